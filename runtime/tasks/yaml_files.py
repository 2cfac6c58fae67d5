"""Tasks from YAML files."""

import contextlib
from collections.abc import Iterator
from typing import Any

import yaml

from rollmill.core.errors import ConfigError
from rollmill.core.size_limits import MAX_TASK_BYTES
from rollmill.runtime.inputs.yaml import Loader, problem_in
from rollmill.runtime.tasks.fields import holds_rows, plain_name
from rollmill.runtime.tasks.text_file import Rows, TextFile
from rollmill.runtime.tasks.yaml_sizes import MeasuredStream, row_starts

_FIELDS_KEPT_AS_TYPED = ("id", "prompt", "answer")


def read_yaml(file: TextFile, columns: dict[str, str]) -> Rows:
    """A list of mappings, or a mapping in each document. Going by events keeps a long list out of memory."""
    kept_as_typed = {plain_name(columns.get(field, field)) for field in _FIELDS_KEPT_AS_TYPED}
    with file.open() as text, contextlib.closing(MeasuredStream(file, text)) as stream:
        try:
            loader: Any = Loader(stream, "", MAX_TASK_BYTES)  # PyYAML's event methods have no types
            for is_list_item in row_starts(loader):
                line = loader.peek_event().start_mark.line + 1
                stream.line = line
                node = loader.compose_node(None, None)
                stream.end_row()
                _keep_numbers_as_typed(node, kept_as_typed)
                row = loader.construct_document(node)
                if not is_list_item and holds_rows(row):
                    raise file.error(line, "the file must be a list of tasks, not a mapping that holds them")
                if row is not None:
                    yield line, row
        except yaml.YAMLError as error:
            raise ConfigError(f"{file.source}{problem_in(error)}") from None


def _keep_numbers_as_typed(row: yaml.Node, names: set[str]) -> None:
    """An id `1.10` is not 1.1, nor an answer `1e3` 1000.0."""
    for name, value in _members(row):
        if name not in names:
            inner_names = {path.removeprefix(f"{name}.") for path in names if path.startswith(f"{name}.")}
            if inner_names:
                _keep_numbers_as_typed(value, inner_names)
            continue
        items = value.value if isinstance(value, yaml.SequenceNode) else [value]
        for item in items:
            is_number = item.tag.endswith((":int", ":float"))
            if is_number and not _prints_as_typed(item.value):
                item.tag = "tag:yaml.org,2002:str"


def _prints_as_typed(number: str) -> bool:
    try:
        return str(float(number) if "." in number else int(number)) == number
    except ValueError:  # 1e3, or .inf
        return False


def _members(node: yaml.Node) -> Iterator[tuple[str, yaml.Node]]:
    """What is directly inside a node, under each name by which a dotted path can reach it."""
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            yield plain_name(str(key.value)), value
    elif isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            yield str(index), item
            yield str(index - len(node.value)), item
