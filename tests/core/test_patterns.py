"""What every regular expression in the source must avoid."""

import re

from support.tools import ROOT

LAYERS = ("app", "actors", "runtime", "policies", "environments", "core")


def test_no_group_has_a_possessive_quantifier():
    """Python before 3.11.5, as on Debian 12, matches it wrongly. An atomic group, `(?>(?:...)*)`, means the same."""
    possessive = re.compile(r"(?<!\\)\)(?:[*+?]|\{[\d,]+\})\+")
    files = [file for layer in LAYERS for file in (ROOT / layer).rglob("*.py")]
    assert files and [file for file in files if possessive.search(file.read_text())] == []
