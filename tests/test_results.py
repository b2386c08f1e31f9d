"""The published tables match the result rows, and their sweep files are still valid."""

import csv
import runpy
from pathlib import Path

import numpy as np
import pytest

from ogive.config.resolve import resolve_settings
from ogive.experiments.sweeps.file import read_sweep

ROOT = Path(__file__).parents[1]
COLUMNS = "algo,env,variant,seed,steps,return,best_return,minutes,commit"


@pytest.mark.parametrize("path", sorted(ROOT.glob("benchmarks/sweeps/*")), ids=lambda p: p.stem)
def test_benchmark_sweep_settings_are_valid(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for job in read_sweep(path).jobs:
        assert resolve_settings(job.algo, job.run_settings).seed < 100


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("benchmarks/results/*.csv")), ids=lambda p: p.stem
)
def test_each_reported_run_has_one_row(path):
    header, *rows = csv.reader(path.read_text().splitlines())
    assert ",".join(header) == COLUMNS
    assert len({tuple(row[:5]) for row in rows}) == len(rows) > 0


@pytest.fixture
def tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return runpy.run_path(str(ROOT / "benchmarks/tables.py"))


def test_manual_tables_match_result_rows(tables):
    page = (ROOT / "docs/results.md").read_text("utf-8")
    blocks = [block for block in tables["BLOCK"].finditer(page) if block[1] != "curves"]
    assert blocks
    for block in blocks:
        assert block[0] == tables["filled"](block)


def test_difference_has_welch_interval(tables):
    # Each mean has a variance of 1/3, so there are 4 degrees of freedom: 2.776 * sqrt(2/3) = 2.27.
    scores, baseline = np.array([4.0, 5, 6]), np.array([2.0, 3, 4])
    assert tables["difference"](scores, baseline) == "2.0 (−0.3 to 4.3)"
