"""Picks the reader for a task file. Each reader streams its rows, and raises ConfigError for a file that is wrong."""

from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path, PurePosixPath

from rollmill.core.errors import ConfigError
from rollmill.runtime.config import TaskSource
from rollmill.runtime.inputs.text import Source, open_bytes
from rollmill.runtime.tasks.arrow_files import read_hugging_face, read_parquet
from rollmill.runtime.tasks.fields import KNOWN_FIELDS
from rollmill.runtime.tasks.harbor_folders import harbor_folders_in, read_harbor_folders
from rollmill.runtime.tasks.json_files import read_json, read_json_lines, read_wrapped_json
from rollmill.runtime.tasks.tables import NO_HEADER_ADVICE, name_at, read_headerless_table, read_table
from rollmill.runtime.tasks.text_file import Rows, TextFile
from rollmill.runtime.tasks.yaml_files import read_yaml

# The candidates for each kind of table, the likeliest first.
_SEPARATORS = {".csv": ",;\t|", ".tsv": "\t,;|", ".tab": "\t,;|"}
_JSON_EXTENSIONS = (".json", ".jsonl", ".ndjson")


class Unit(StrEnum):
    """What the number that comes with each row counts."""

    LINE = "line"
    ROW = "row"
    FOLDER = "task folder"


def column_names(settings: TaskSource) -> dict[str, str]:
    """`tasks.columns`, with each position as the name that the reader gives to that column."""
    names = {}
    for field, column in settings.columns.items():
        is_position = not settings.header and str(column).isdecimal()
        names[field] = name_at(int(column)) if is_position else str(column)
    return names


def header_hint(source: Source, settings: TaskSource, names: Iterable[str]) -> str:
    """What to add to an error about a missing column, if the table's first row may not have been a header."""
    has_header = settings.header and _extension_of(source) in _SEPARATORS
    if has_header and set(KNOWN_FIELDS).isdisjoint(names):
        return f" ({NO_HEADER_ADVICE})"
    return ""


def reader_for(source: Source, settings: TaskSource) -> tuple[Rows, Unit]:
    is_folder = isinstance(source, Path) and source.is_dir()
    if isinstance(source, Path) and is_folder and (folders := harbor_folders_in(source)):
        _refuse_encoding(source, settings, "a folder of Harbor tasks")
        _refuse_layout_settings(source, "", settings)
        return read_harbor_folders(folders, source, Path(settings.path or source)), Unit.FOLDER
    if settings.dataset or is_folder:
        _refuse_encoding(source, settings, "a Hugging Face dataset")
        _refuse_layout_settings(source, "", settings)
        return read_hugging_face(source, settings.subset, settings.split), Unit.ROW
    if settings.split or settings.subset:
        raise ConfigError(
            f"{source}: tasks.split and tasks.subset are for a Hugging Face dataset, and this is one file"
        )

    extension = _extension_of(source)
    _refuse_layout_settings(source, extension, settings)
    if extension == ".parquet":
        _refuse_encoding(source, settings, "a Parquet file")
        return read_parquet(source), Unit.ROW
    return _text_reader_for(source, extension, settings), Unit.LINE


def _text_reader_for(source: Source, extension: str, settings: TaskSource) -> Rows:
    columns = column_names(settings)
    if settings.records is not None:
        return read_wrapped_json(TextFile(source, settings.encoding), settings.records)
    if extension in _SEPARATORS:
        read = read_table if settings.header else read_headerless_table
        return read(TextFile(source, settings.encoding), _SEPARATORS[extension], columns.values())
    match extension:
        case ".yaml" | ".yml":
            return read_yaml(TextFile(source, settings.encoding), columns)
        case ".json":
            return read_json(TextFile(source, settings.encoding))
        case ".jsonl" | ".ndjson":
            return read_json_lines(TextFile(source, settings.encoding))
    with open_bytes(source):  # a missing file is the likelier mistake
        advice = "save it as CSV" if extension in (".xlsx", ".xls", ".ods") else "give it the right extension"
        raise ConfigError(f"{source}: a task file must end in .jsonl, .json, .csv, .tsv, .yaml or .parquet; {advice}")


def _extension_of(source: Source) -> str:
    name = source.name if isinstance(source, Path) else source.partition("?")[0]
    return PurePosixPath(name.lower().removesuffix(".gz")).suffix


def _refuse_layout_settings(source: Source, extension: str, settings: TaskSource) -> None:
    if not settings.header and extension not in _SEPARATORS:
        raise ConfigError(f"{source}: tasks.header is for a CSV or TSV file")
    if settings.records is not None and extension not in _JSON_EXTENSIONS:
        raise ConfigError(f"{source}: tasks.records is for a JSON file")


def _refuse_encoding(source: Source, settings: TaskSource, kind: str) -> None:
    if settings.encoding is not None:
        raise ConfigError(f"{source}: tasks.encoding is for a text file, and this is {kind}")
