"""Opens the text files that users bring."""

import codecs
import contextlib
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from rollmill.environments.errors import ConfigError


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """UTF-8, or UTF-16 with a byte-order mark; any line ending. Pass what is read through `require_decoded`."""
    try:
        with path.open("rb") as raw:
            is_wide = raw.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            yield io.TextIOWrapper(raw, "utf-16" if is_wide else "utf-8-sig", errors="surrogateescape")
    except FileNotFoundError:
        raise ConfigError(f"{path}: no such file") from None
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: the file begins as UTF-16, but is not valid UTF-16") from None


def require_decoded(text: str, path: Path, first_line: int = 1) -> str:
    try:
        text.encode()
        at = text.find("\0")
    except UnicodeEncodeError as error:
        at = error.start
    if at >= 0:
        line = first_line + text.count("\n", 0, at)
        raise ConfigError(f"{path}, line {line}: this is not UTF-8 text; save the file as UTF-8")
    return text


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f'the key "{next(name for name in mapping if names.count(name) > 1)}" appears twice')
    return mapping


parse_json = json.JSONDecoder(object_pairs_hook=_without_repeats).decode
