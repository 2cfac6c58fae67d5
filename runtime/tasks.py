"""A run's tasks: a count, or the rows of a JSON Lines file."""

import array
import hashlib
import itertools
import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rollmill.environments.errors import ConfigError
from rollmill.environments.values import Task
from rollmill.runtime.config import RunConfig
from rollmill.runtime.dataset.strings import Unstorable, to_json
from rollmill.runtime.text_files import open_text, parse_json, require_decoded

NO_ROW = "{}"


class Tasks:
    """Rows as JSON text, so that each episode parses a copy of its own."""

    def __init__(self, count: int) -> None:
        self.count = count

    def rows(self) -> Iterator[str]:
        return itertools.repeat(NO_ROW, self.count)

    def digest(self, count: int) -> str | None:
        """Of the first `count` rows."""
        return None

    def close(self) -> None:
        pass


class TaskFile(Tasks):
    """Checked whole before the run, and copied aside, so that an edit in mid-run cannot reach it."""

    def __init__(self, path: Path) -> None:
        super().__init__(0)
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115 - closed by `close`
        try:
            hashes = array.array("q")  # the ids themselves would take a gigabyte for ten million rows
            for _, row in _read_rows(path):
                hashes.append(hash(task_id(row, self.count)))
                self._copy.write(json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
                self.count += 1
            if not self.count:
                raise ConfigError(f"{path}: the file holds no tasks")
            _require_distinct_ids(path, np.frombuffer(hashes, np.int64))
        except BaseException:
            self.close()
            raise

    def rows(self) -> Iterator[str]:
        """Each call keeps its own place in the file."""
        offset = 0
        while True:
            self._copy.seek(offset)
            if not (lines := self._copy.readlines(2**16)):
                return
            offset = self._copy.tell()
            yield from (line[:-1].decode() for line in lines)

    def digest(self, count: int) -> str:
        digest = hashlib.sha256()
        for row in itertools.islice(self.rows(), count):
            digest.update(row.encode() + b"\n")
        return digest.hexdigest()

    def close(self) -> None:
        self._copy.close()


class GivenTasks(Tasks):
    """Rows from the calling program."""

    def __init__(self, rows: Iterable[Mapping[str, Any]]) -> None:
        self._rows = []
        for index, row in enumerate(rows):
            try:
                if not isinstance(row, Mapping):
                    raise TypeError(f"a task must be a dict, not {type(row).__name__}")
                plain = json.loads(to_json(row, set()))
                self._rows.append(json.dumps(_checked(plain), ensure_ascii=False))
            except (TypeError, ValueError, Unstorable) as error:
                raise ConfigError(f"task {index}: {error}") from None
        super().__init__(len(self._rows))

    def rows(self) -> Iterator[str]:
        return iter(self._rows)


def open_tasks(config: RunConfig) -> Tasks:
    return Tasks(config.tasks) if isinstance(config.tasks, int) else TaskFile(config._locate(config.tasks))


def task_id(task: Task, index: int) -> str:
    return str(index if task.get("id") is None else task["id"])


def _require_distinct_ids(path: Path, hashes: Any) -> None:
    hashes.sort()
    repeated = set(hashes[1:][hashes[1:] == hashes[:-1]].tolist())
    first_use: dict[str, int] = {}
    for index, (number, row) in enumerate(_read_rows(path) if repeated else ()):
        if hash(name := task_id(row, index)) in repeated and first_use.setdefault(name, number) != number:
            raise ConfigError(f'{path}, line {number}: the id "{name}" is already used on line {first_use[name]}')


def _read_rows(path: Path) -> Iterator[tuple[int, Task]]:
    with open_text(path) as file:
        if path.suffix.lower() in (".csv", ".tsv", ".parquet", ".yaml", ".yml", ".gz", ".xlsx"):
            raise ConfigError(f"{path}: a task file must be JSON Lines, with one JSON object on each line")
        for number, line in enumerate(file, 1):
            # A byte-order mark is also left in mid-file by joining files.
            if not (line := require_decoded(line, path, number).lstrip("\ufeff").strip()):
                continue
            try:
                row = _checked(parse_json(line))
            except json.JSONDecodeError as error:
                problem = f"{error.msg.removesuffix(' at')} at column {error.colno}"
                raise ConfigError(f"{path}, line {number}: each line must be one JSON object ({problem})") from None
            except (ValueError, RecursionError) as error:
                raise ConfigError(f"{path}, line {number}: {error}") from None
            yield number, row


def _checked(row: Any) -> Task:
    if not isinstance(row, dict):
        raise ValueError(f"each line must be one JSON object, not {json.dumps(row):.40}")
    if type(row.get("id")) not in (str, int, type(None)):
        raise ValueError(f"id must be text or a whole number, not {json.dumps(row['id']):.40}")
    seed = row.get("seed")
    # As pandas writes a column with gaps, and as a converted spreadsheet has it.
    if (type(seed) is float and seed.is_integer() and seed < 2**53) or (type(seed) is str and seed.isdecimal()):
        seed = row["seed"] = int(seed)
    if seed is not None and not (type(seed) is int and 0 <= seed < 2**63):
        raise ValueError(f"seed must be a whole number from 0 to 2**63 - 1, not {json.dumps(seed):.40}")
    return row
