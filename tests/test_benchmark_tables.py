"""`python -m benchmarks --write`, with made-up rows in place of the benchmarks."""

import os
import pickle
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from benchmarks import __main__ as command
from benchmarks import tables
from benchmarks.catalogue import Benchmark
from benchmarks.report import Finding, Row, require

PAGE = """\
# Figures for 128³ voxels

| Work | Peer | Its time | ebmdsl | Ratio | One thread | Gain | Answers: the peer's, ours |
|---|---|---|---|---|---|---|---|
| `both` | old | 9 s | 1 s | 9.0 | 8.0 | 1.1 | old |
| `both`, longer | old | 9 s | 1 s | 9.0 | 8.0 | 1.1 | old |
| no ratio | old | 9 s | 1 s | | 9.0 | | old |
| twice | | | | | | | |

| Work | Peer | Its time | ebmdsl | One thread | Answers: the peer's, ours |
|---|---|---|---|---|---|
| serial | old | 9 s | 1 s | 9.0 | old |

| Work | All cores | One thread | Result |
|---|---|---|---|
| alone | 9 s | 8 s | old |
| new | | | |
| twice | | | |

| Work | One thread | Result |
|---|---|---|
| kernel | 9 s | old |

| Term | Meaning |
|---|---|
| alone | another kind of table |
"""
ROWS = [
    *(Row(work, "peer", 3, 0.25, "equal") for work in ("`both`", "no ratio", "serial")),
    *(Finding(work, 2, "found") for work in ("alone", "new", "kernel")),
]


def job(data, threads):
    """A benchmark that takes its rows from the data's folder, and is twice as fast on all cores."""
    assert threads is None or os.environ["OMP_NUM_THREADS"] == str(threads)
    rows = pickle.loads((data / "rows").read_bytes())
    return [replace(row, our_seconds=row.our_seconds * (threads or 0.5)) for row in rows]


def disagreement(data, threads):
    require(False, "1 and 2")


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the command on a benchmark that gives `rows`, and returns the page's lines that changed."""
    (page := tmp_path / "benchmarks.md").write_text(PAGE, encoding="utf-8")
    monkeypatch.setattr(tables, "PAGE", page)
    monkeypatch.setattr(command, "BENCHMARKS", {"disagreement": Benchmark(__name__, (1,)), "job": Benchmark(__name__)})
    monkeypatch.setattr(command, "ProcessPoolExecutor", lambda workers, context: ThreadPoolExecutor(workers))
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        monkeypatch.setenv(variable, "7")

    def run(rows, *options):
        (tmp_path / "rows").write_bytes(pickle.dumps(rows))
        command.main([str(tmp_path), "--only", "job", *options])
        lines = zip(PAGE.split("\n"), page.read_text(encoding="utf-8").split("\n"), strict=True)
        return [new for old, new in lines if new != old]

    return run


def test_a_whole_run_fills_the_columns_that_each_table_has(run):
    assert run(ROWS, "--write") == [
        "| `both` | peer | 3.00 s | 125 ms | 24.0 | 12.0 | 2.0 | equal |",
        "| no ratio | peer | 3.00 s | 125 ms | 24.0 | 12.0 | 2.0 | equal |",
        "| serial | peer | 3.00 s | 250 ms | 12.0 | equal |",
        "| alone | 1.00 s | 2.00 s | found |",
        "| new | 1.00 s | 2.00 s | found |",
        "| kernel | 2.00 s | found |",
    ]


def test_one_thread_fills_its_column_and_rows_with_no_figure_for_all_cores(run):
    assert run(ROWS, "--write", "--threads", "1") == [
        "| `both` | old | 9 s | 1 s | 9.0 | 12.0 | 1.1 | old |",
        "| no ratio | peer | 3.00 s | 250 ms | | 12.0 | | equal |",
        "| serial | peer | 3.00 s | 250 ms | 12.0 | equal |",
        "| alone | 9 s | 2.00 s | old |",
        "| new | | 2.00 s | found |",
        "| kernel | 2.00 s | found |",
    ]


def test_nothing_is_written_unasked(run):
    assert run(ROWS) == []


def test_other_numbers_of_threads_are_refused(run, capsys):
    with pytest.raises(SystemExit):
        run(ROWS, "--write", "--threads", "2")
    assert "--write takes only --threads 1" in capsys.readouterr().err


def test_rows_without_a_place_are_listed(run):
    with pytest.raises(SystemExit) as failure:
        run([Finding(work, 2, "found") for work in ("unknown", "twice", "`both`")], "--write")
    assert str(failure.value).splitlines() == [
        "not written to benchmarks.md: unknown (no rows have this name)",
        "not written to benchmarks.md: twice (2 rows have this name)",
        "not written to benchmarks.md: `both` (its table needs the columns Result)",
    ]
    assert run([]) == []


def test_a_run_on_all_cores_needs_its_column(run):
    message = "not written to benchmarks.md: kernel (its table needs the column All cores)"
    assert tables.write([Finding("kernel", 2, "found")], [], tables.PAGE) == [message]


def test_a_disagreement_fails_the_run_after_the_other_benchmarks(run):
    with pytest.raises(SystemExit, match="disagreement failed: the two sides disagree: 1 and 2"):
        run([Finding("new", 2, "found")], "--write", "--only", "disagreement", "job")
    assert run([]) == ["| new | 1.00 s | 2.00 s | found |"]


def test_each_row_of_the_real_page_has_a_name_of_its_own():
    rows = tables.table_rows(tables.PAGE.read_text(encoding="utf-8").split("\n"))
    counts = Counter(cells["Work"] for _, cells in rows if "Work" in cells)
    assert len(counts) > 100
    assert [work for work, count in counts.items() if count > 1 or work.startswith("The same")] == []
