"""CSV and TSV as spreadsheets save them. Every cell stays the text that it is."""

import contextlib
import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rollmill.core.errors import ConfigError
from rollmill.core.logging import log
from rollmill.core.size_limits import MAX_TASK_BYTES, too_large
from rollmill.runtime.tasks.fields import KNOWN_FIELDS, plain_name
from rollmill.runtime.tasks.table_header import Header, find_first_row, find_header, is_blank
from rollmill.runtime.tasks.text_file import Rows, TextFile

NO_HEADER_ADVICE = "if the file has no header row, set tasks.header: false"

_SAMPLED_LINES = 200
_NUMBER_OR_SENTENCE = re.compile(r"-?[\d.]+|.* .*[?.]", re.DOTALL)
_FAILED_DOWNLOAD = re.compile(r"\s*(<!doctype html|<html|version https://git-lfs)", re.IGNORECASE)
_EXCEL_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\s*')


def read_table(file: TextFile, separators: str, mapped_columns: Iterable[str]) -> Rows:
    """`separators` are the candidates, the likeliest first. `mapped_columns` are those that the config names."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TASK_BYTES))
    mapped = set(map(plain_name, mapped_columns))
    known = {*KNOWN_FIELDS, *mapped}

    with contextlib.closing(file.lines()) as lines:
        sample = list(itertools.islice(lines, _SAMPLED_LINES))
        header = _header_of(file, sample, separators, known, mapped)
        records = _records(file, itertools.chain(sample[header.line - 1 :], lines), header)
        _, header_cells = next(records, (0, []))
        columns = _Columns(_column_names(file, header.line, header_cells), known, header.separator)
        if known.isdisjoint(columns.names) and _looks_like_a_task(header_cells):
            log.warning("header_looks_like_a_task", file=str(file.source), line=header.line, advice=NO_HEADER_ADVICE)
        for line, cells in records:
            if _repeats_header(cells, header_cells):  # where two files were joined
                continue
            if problem := columns.mismatch(cells):
                raise file.error(line, problem)
            yield line, columns.row_of(cells)


def read_headerless_table(file: TextFile, separators: str, mapped_columns: Iterable[str]) -> Rows:
    """Like `read_table`, but every row is a task, and the columns are named by their positions."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TASK_BYTES))
    mapped = set(map(plain_name, mapped_columns))

    with contextlib.closing(file.lines()) as lines:
        sample = list(itertools.islice(lines, _SAMPLED_LINES))
        start = find_first_row(sample, _candidate_separators(file, sample, separators))
        columns = None
        for line, cells in _records(file, itertools.chain(sample, lines), start):
            if columns is None:
                names = [name_at(position) for position in range(1, len(cells) + 1)]
                columns = _Columns(names, mapped, start.separator)
                if len(cells) > 1 and is_blank(cells[1:]):
                    advice = "with tasks.header: false it is a task, so remove it if it is a title"
                    log.warning("first_row_looks_like_a_title", file=str(file.source), line=line, advice=advice)
            width = len(columns.names)
            if len(cells) < width or not is_blank(cells[width:]):
                advice = f"put quotes around a cell that holds {start.separator!r}, and remove any title"
                raise file.error(line, f"there are {len(cells)} cells, but the first row has {width}; {advice}")
            yield line, columns.row_of(cells)


def name_at(position: int) -> str:
    """The name of a column in a table with no header. Positions count from 1."""
    return f"column_{position}"


def _repeats_header(cells: list[str], header_cells: list[str]) -> bool:
    if cells[0].strip().casefold() != header_cells[0].strip().casefold():  # a cheap test, which clears nearly every row
        return False
    return list(map(plain_name, cells)) == list(map(plain_name, header_cells))


def _looks_like_a_task(header_cells: list[str]) -> bool:
    return any(_NUMBER_OR_SENTENCE.fullmatch(cell.strip()[-200:]) for cell in header_cells)


def _candidate_separators(file: TextFile, sample: list[str], separators: str) -> str:
    """Takes Excel's line that declares the separator out of the sample."""
    if _FAILED_DOWNLOAD.match("".join(sample[:3])):
        raise ConfigError(f"{file.source}: this is a web page or a Git LFS pointer, not the table; download it again")
    declared = _EXCEL_SEPARATOR_LINE.fullmatch(sample[0]) if sample else None
    if declared:
        separators = declared[1]
        sample[0] = "\n"  # not removed, so that the lines keep their numbers
    return separators


def _header_of(file: TextFile, sample: list[str], separators: str, known: set[str], mapped: set[str]) -> Header:
    header = find_header(sample, _candidate_separators(file, sample, separators), known, mapped)
    lines_above = sample[: header.line - 1]
    if any(line.strip(f"{header.separator} \n") for line in lines_above):
        log.warning("lines_above_the_header_skipped", file=str(file.source), header_line=header.line)
    return header


class _WatchedLines:
    """Feeds the csv module, and notes how far it got. It has one type of error, so this is what tells the cause."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._lines = lines
        self.record_size = 0
        self.has_ended = False

    def __iter__(self) -> Iterator[str]:
        for line in self._lines:
            self.record_size += len(line)
            if self.record_size > MAX_TASK_BYTES:
                raise csv.Error
            yield line
        self.has_ended = True


def _records(file: TextFile, lines: Iterable[str], header: Header) -> Iterator[tuple[int, list[str]]]:
    """The first line and the cells of each record that is not blank, from the header on."""
    watched = _WatchedLines(lines)
    reader = csv.reader(watched, delimiter=header.separator, strict=True, skipinitialspace=header.is_padded)
    first_line = header.line
    try:
        for cells in reader:
            if not is_blank(cells):
                yield first_line, cells
            first_line = header.line + reader.line_num
            watched.record_size = 0
    except csv.Error:
        if watched.has_ended:
            raise file.error(first_line, "a quote is not closed") from None
        if watched.record_size > MAX_TASK_BYTES:
            raise file.error(first_line, f"{too_large(MAX_TASK_BYTES)}, or a quote is not closed") from None
        raise file.error(first_line, "a quote inside a cell must be doubled") from None


def _column_names(file: TextFile, line: int, cells: list[str]) -> list[str]:
    names = list(map(plain_name, cells))
    for name, count in Counter(names).items():
        if name and count > 1:
            hint = f" ({NO_HEADER_ADVICE})" if set(KNOWN_FIELDS).isdisjoint(names) else ""
            raise file.error(line, f'the column "{name}" appears twice{hint}')
    return names


@dataclass(frozen=True, slots=True)
class _Columns:
    """Turns a record's cells into a row. A column whose name is empty is left out."""

    names: list[str]
    known: set[str]
    separator: str

    def mismatch(self, cells: list[str]) -> str | None:
        """Why the cells do not fit the header, if they do not."""
        # A first column with no name is the index that pandas and R write.
        pairs = itertools.zip_longest(self.names[1:], cells[1:], fillvalue="")
        if any(cell.strip() for name, cell in pairs if not name):
            cell_count = max(number for number, cell in enumerate(cells, 1) if cell.strip())
            advice = f"name every column, and put quotes around a cell that holds {self.separator!r}"
        elif any(self.names[len(cells) :]):
            cell_count = len(cells)
            advice = "the line may be torn"
        else:
            return None
        name_count = sum(1 for name in self.names if name)
        return f"there are {cell_count} cells, but the header names {name_count}; {advice}"

    def row_of(self, cells: list[str]) -> dict[str, str | None]:
        row: dict[str, str | None] = {}
        for name, cell in zip(self.names, cells, strict=False):
            if name:
                is_null = name in self.known and not cell.strip()
                row[name] = None if is_null else cell
        return row
