"""The code and the manual use the field's standard terms."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PATTERNS = ["src/**/*.py", "tests/**/*.py", "benchmarks/**/*.py", "docs/**/*.md", "*.md"]
REPLACEMENTS = {
    "wanted": "expected",
    "luck|lucky": "variance, or noise",
    "cures?": "hint",
    "folders?": "directory",
    "optimiser": "optimizer",
    r"normalis\w+": "normalize",
    r"prioritis\w+": "prioritize",
}
RELEASED_NAMES = re.compile(r'["`](folder|normalised)["`]|[Hh]uman-normalised')
"""A column and values of a report's CSV file, which users' programs read."""


@pytest.mark.parametrize("word", REPLACEMENTS)
def test_banned_word_is_not_used(word):
    banned = re.compile(f"(?<![a-z])({word})(?![a-z])", re.IGNORECASE)
    paths = {path for pattern in PATTERNS for path in ROOT.glob(pattern)} - {Path(__file__)}
    offenders = [
        str(path.relative_to(ROOT))
        for path in sorted(paths)
        if banned.search(RELEASED_NAMES.sub("", path.read_text()))
    ]
    assert not offenders, f"Write {REPLACEMENTS[word]} instead of {word}."
