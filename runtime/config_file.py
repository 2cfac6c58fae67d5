"""Reads a config from YAML, TOML, JSON or a dict, and applies `--set`."""

import json
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from rollmill.environments.errors import ConfigError
from rollmill.environments.validation import validate
from rollmill.runtime.config import RunConfig
from rollmill.runtime.text_files import open_text, parse_json, require_decoded

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | RunConfig


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f'the key "{key.value}" appears twice', key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 1e3 as text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def load_config(
    source: ConfigSource, overrides: Iterable[str] = (), output: str | None = None, *, needs_output: bool = True
) -> RunConfig:
    config = _load(source, overrides, output)
    if needs_output and config.output is None:
        raise ConfigError(f'{f"{source}: " if config._file else ""}the key "output" is missing')
    return config


def _load(source: ConfigSource, overrides: Iterable[str], output: str | None) -> RunConfig:
    if isinstance(source, RunConfig):
        return source
    if isinstance(source, Mapping):
        return validate(RunConfig, dict(source))
    path = Path(source).expanduser()
    values = apply_overrides(read_config(path), overrides)
    if output is not None:
        values["output"] = output if "://" in output or not output else str(Path(output).expanduser().absolute())
    try:
        config = validate(RunConfig, values)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    config._file, config._base = path.absolute(), path.absolute().parent
    return config


def read_config(path: Path) -> dict[str, Any]:
    with open_text(path) as file:
        text = require_decoded(file.read(), path)
    parsers = {".yaml": _parse_yaml, ".yml": _parse_yaml, ".toml": tomllib.loads, ".json": parse_json}
    if path.suffix.lower() not in parsers:
        raise ConfigError(f"{path}: a config's name must end in .yaml, .yml, .toml or .json")
    try:
        values = parsers[path.suffix.lower()](text)  # type: ignore[operator]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = "a tab cannot be used here; use spaces" if "'\\t'" in str(error.problem) else error.problem
        raise ConfigError(f"{path}, line {line}: {problem}") from None
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}, line {error.lineno}: {error.msg}") from None
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise ConfigError(f"{path}: {error}") from None
    if not isinstance(values, dict):
        raise ConfigError(f"{path}: a config must be a mapping with the keys environment, policy and output")
    return values


def _parse_yaml(text: str) -> Any:
    return yaml.load(text, _Loader)


def apply_overrides(values: dict[str, Any], overrides: Iterable[str]) -> dict[str, Any]:
    """Each is KEY=VALUE, with a dotted key and a value in YAML."""
    for override in overrides:
        _apply(values, override)
    return values


def _apply(values: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    parts = key.strip().split(".")
    if not equals or not all(parts):
        raise ConfigError(f'--set takes KEY=VALUE, such as limits.max_steps=50, not "{key}"')
    try:
        value = _parse_yaml(text)
    except (yaml.YAMLError, ValueError) as error:
        if text.lstrip().startswith(("[", "{")):
            raise ConfigError(f"--set {key}: {getattr(error, 'problem', error)}") from None
        value = text
    # Without brackets or quotes it is a sentence, whose "a: b" and "# c" are not YAML's.
    if not text.lstrip().startswith(("[", "{", '"', "'")) and (isinstance(value, dict | list | str) or "#" in text):
        value = text

    holder: Any = values
    for depth, part in enumerate(parts):
        index: Any = part
        if isinstance(holder, list) and part.isdecimal() and int(part) < len(holder):
            index = int(part)
        elif not isinstance(holder, dict):
            raise ConfigError(f'--set {key}: "{".".join(parts[:depth])}" has no part "{part}"')
        if depth == len(parts) - 1:
            holder[index] = value
            return
        inner = holder.get(index) if isinstance(holder, dict) else holder[index]
        if isinstance(inner, str) and (parts[: depth + 1] in (["environment"], ["policy"]) or isinstance(holder, list)):
            inner = {"type": inner}
        holder[index] = holder = {} if inner is None else inner
