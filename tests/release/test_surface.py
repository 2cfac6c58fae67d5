import re
from pathlib import Path

import pytest

import rollmill
from support.surface import surface
from support.tools import ROOT

PINNED = Path(__file__).with_name("surface.txt").read_text().splitlines()


def test_all_that_was_released_is_still_there():
    """A line may go only for one that accepts every use of the old, such as a signature with one more option."""
    assert sorted(set(PINNED) - set(surface())) == []


def test_nothing_becomes_public_by_accident():
    """If it is meant: python tests/support/surface.py > tests/release/surface.txt"""
    assert sorted(set(surface()) - set(PINNED)) == []


def test_the_reference_has_every_name():
    page = (ROOT / "docs" / "python.md").read_text()
    assert [name for name in rollmill.__all__ if not re.search(rf"`{name}\b", page)] == []


@pytest.mark.parametrize(
    ("pattern", "page"),
    [
        (r"commands: \w+ (--[\w-]+)", "command-line.md"),
        (r"commands: (\w+)", "command-line.md"),
        (r"keys: (?:\S+\.)?(\w+)(?: =|$)", "[ctm]*.md"),
    ],
)
def test_the_reference_has_every_command_flag_and_key(pattern, page):
    words = set(re.findall(r"[\w-]+", "".join(path.read_text() for path in (ROOT / "docs").glob(page))))
    named = {found[1] for line in PINNED if (found := re.match(pattern, line))}
    assert named and named - words == set()
