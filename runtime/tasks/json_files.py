"""Tasks from JSON and JSON Lines files."""

import json
import re
from typing import Any

from rollmill.core.errors import ConfigError, suggest
from rollmill.core.logging import log
from rollmill.core.size_limits import MAX_TASK_BYTES, too_large
from rollmill.runtime.inputs.text import JSON
from rollmill.runtime.tasks.fields import holds_rows, records_key
from rollmill.runtime.tasks.text_file import Rows, TextFile, TextStream

_CHUNK_CHARACTERS = 2**20
_SPACE = re.compile(r"[\s\ufeff]*")
_LIST_OF_OBJECTS = re.compile(r"\ufeff?\s*\[\s*\{")
_UNCLOSED_STRING = re.compile(r'"(?>(?:[^"\\]++|\\.)*)\\?', re.DOTALL)
# The parser blames a cut token, such as `-Infinity`, on its first character, which is at most this far back.
_MAX_TOKEN_LENGTH = 16


def read_json_lines(file: TextFile) -> Rows:
    """One object on each line. A file that holds one JSON list is read as that, despite its extension."""
    with file.open() as stream:
        start = stream.read(4096)
    if _LIST_OF_OBJECTS.match(start):
        yield from read_json(file)
        return

    row_count = 0
    row = None
    for number, line in enumerate(file.lines(), 1):
        text = line.strip()
        if not text:
            continue
        try:
            row = JSON.decode(text)
        except json.JSONDecodeError as error:
            problem = f"each line must be one JSON object ({_problem_in(error)} at column {error.colno})"
            raise file.error(number, problem) from None
        except (ValueError, RecursionError) as error:
            raise file.error(number, error) from None
        row_count += 1
        yield number, row
    if row_count == 1 and isinstance(row, dict) and holds_rows(row) and (key := records_key(row)):
        log.warning("file_read_as_one_task", file=str(file.source), advice=_records_advice(key))


def read_json(file: TextFile) -> Rows:
    """One list of objects, or objects one after another, as a `.json` file from a dataset hub often holds."""
    with file.open() as stream:
        scanner = _Scanner(file, stream)
        if scanner.take("["):
            yield from _list_items(scanner)
            if scanner.peek():
                raise scanner.error("there is more after the list's end")
        else:
            yield from _consecutive_values(scanner)


def read_wrapped_json(file: TextFile, records: str) -> Rows:
    """One object, in which `records` is the key of the list of tasks, or a dotted path to that."""
    with file.open() as stream:
        scanner = _Scanner(file, stream)
        if not scanner.take("{"):
            raise scanner.error("tasks.records is for a file that is one JSON object, and this is not")
        yield from _items_under(scanner, records)
        if scanner.peek():
            raise scanner.error("tasks.records is for a file that is one JSON object, and there is more after its end")


def _items_under(scanner: "_Scanner", path: str) -> Rows:
    """Reads to the end of the object that the scanner has just entered."""
    keys: set[str] = set()
    is_found = False
    while not scanner.take("}"):
        if keys and not scanner.take(","):
            raise scanner.error("a comma is missing" if scanner.peek() else "the object is not closed")
        key = _next_key(scanner)
        if key in keys:
            raise scanner.error(f'the key "{key}" appears twice')
        keys.add(key)

        if key == path and not is_found:
            if not scanner.take("["):
                raise scanner.error(f'tasks.records must name a list, and "{key}" is not one')
            is_found = True
            yield from _list_items(scanner)
        elif path.startswith(f"{key}.") and not is_found and scanner.take("{"):
            is_found = True
            yield from _items_under(scanner, path.removeprefix(f"{key}."))
        else:
            _skip_value(scanner)
    if not is_found:
        raise scanner.error(f'there is no key "{path}" for tasks.records. {suggest(path, keys)}')


def _next_key(scanner: "_Scanner") -> str:
    if scanner.peek() != '"':
        raise scanner.error("a key in double quotes is missing")
    _, key = scanner.next_value()
    if not scanner.take(":"):
        raise scanner.error("a colon is missing")
    return str(key)


def _skip_value(scanner: "_Scanner") -> None:
    """A list goes item by item, since another split of the dataset may be larger than one value can be."""
    if scanner.take("["):
        for _ in _list_items(scanner):
            pass
    else:
        scanner.next_value()


def _records_advice(key: str) -> str:
    return f'if the tasks are its "{key}", set tasks.records: {key}'


def _list_items(scanner: "_Scanner") -> Rows:
    is_first = True
    while not scanner.take("]"):
        if not is_first and not scanner.take(","):
            raise scanner.error("a comma is missing" if scanner.peek() else "the list is not closed")
        is_first = False
        yield scanner.next_value()


def _consecutive_values(scanner: "_Scanner") -> Rows:
    is_first = True
    while scanner.peek():
        line, value = scanner.next_value()
        is_only_value = is_first and not scanner.peek()
        if is_only_value and holds_rows(value):
            problem = "the file must be a list of tasks, not one object (in pandas, orient='records')"
            key = records_key(value)
            advice = _records_advice(key) if key else "if a list inside it holds them, name that in tasks.records"
            raise scanner.error(f"{problem}; {advice}", line)
        is_first = False
        yield line, value


class _Scanner:
    """Walks through JSON text, and keeps in memory little more than the value at hand."""

    def __init__(self, file: TextFile, stream: TextStream) -> None:
        self._file = file
        self._stream = stream
        self._buffer = ""
        self._position = 0
        self._line = 1
        self._has_ended = False

    def peek(self) -> str:
        """Skips white space, and returns the next character, or "" at the file's end."""
        while True:
            space = _SPACE.match(self._buffer, self._position)
            assert space is not None
            self._advance_to(space.end())
            if self._position < len(self._buffer):
                return self._buffer[self._position]
            self._read_more()
            if self._has_ended:
                return ""

    def take(self, character: str) -> bool:
        """Moves past `character`, if it comes next."""
        if self.peek() != character:
            return False
        self._position += 1
        return True

    def next_value(self) -> tuple[int, Any]:
        """The line where the next value begins, and the value."""
        self.peek()
        while True:
            try:
                value, end = JSON.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                if self._has_ended or not _may_be_cut_short(error):
                    raise self.error(_problem_in(error), self._line_at(error.pos)) from None
                self._read_more()
            except (ValueError, RecursionError) as error:
                raise self.error(error) from None
            else:
                number_may_go_on = type(value) in (int, float) and end > len(self._buffer) - _MAX_TOKEN_LENGTH
                if number_may_go_on and not self._has_ended:
                    self._read_more()
                    continue
                first_line = self._line
                self._advance_to(end)
                return first_line, value

    def error(self, problem: Exception | str, line: int | None = None) -> ConfigError:
        return self._file.error(line or self._line, problem)

    def _line_at(self, position: int) -> int:
        return self._line + self._buffer.count("\n", self._position, position)

    def _advance_to(self, position: int) -> None:
        self._line = self._line_at(position)
        self._position = position

    def _read_more(self) -> None:
        unread = self._buffer[self._position :]
        if len(unread) > MAX_TASK_BYTES:
            raise self.error(too_large(MAX_TASK_BYTES))
        # Doubling the buffer keeps a long value from being parsed again for every chunk.
        more = self._stream.read(max(_CHUNK_CHARACTERS, len(unread)))
        self._buffer = unread + more
        self._position = 0
        self._has_ended = not more


def _may_be_cut_short(error: json.JSONDecodeError) -> bool:
    """Whether more text could cure the error: it is at the buffer's end, or at a string that runs to there."""
    if error.pos > len(error.doc) - _MAX_TOKEN_LENGTH:
        return True
    return _UNCLOSED_STRING.fullmatch(error.doc, error.pos) is not None


def _problem_in(error: json.JSONDecodeError) -> str:
    return error.msg.removesuffix(" at")
