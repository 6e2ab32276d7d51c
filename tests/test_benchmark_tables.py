"""`python -m benchmarks --write`, with made-up rows in place of the benchmarks."""

import sys
import types
from collections import Counter

import pytest

from benchmarks import __main__ as command
from benchmarks import tables
from benchmarks.report import Finding, Row

PAGE = """\
# Figures for 128³ voxels

| Work | Peer | Its time | ebmdsl | Ratio | One thread | Answers: the peer's, ours |
|---|---|---|---|---|---|---|
| `both` | old | 9 s | 1 s | 9.0 | 8.0 | old |
| `both`, longer | old | 9 s | 1 s | 9.0 | 8.0 | old |
| no ratio | old | 9 s | 1 s | | 9.0 | old |
| twice | | | | | | |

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


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the command on a benchmark that gives `rows`, and returns the page's lines that changed."""
    (page := tmp_path / "benchmarks.md").write_text(PAGE, encoding="utf-8")
    monkeypatch.setattr(tables, "PAGE", page)
    monkeypatch.setattr(command, "MODULES", {"job": "job"})

    def run(rows, *options):
        monkeypatch.setitem(sys.modules, "benchmarks.job", types.SimpleNamespace(job=lambda data, threads: rows))
        command.main([str(tmp_path), *options])
        lines = zip(PAGE.split("\n"), page.read_text(encoding="utf-8").split("\n"), strict=True)
        return [new for old, new in lines if new != old]

    return run


def test_all_cores_fill_all_but_one_thread(run, capsys):
    assert run(ROWS, "--write") == [
        "| `both` | peer | 3.00 s | 250 ms | 12.0 | 8.0 | equal |",
        "| no ratio | peer | 3.00 s | 250 ms | 12.0 | 9.0 | equal |",
        "| alone | 2.00 s | 8 s | found |",
        "| new | 2.00 s | | found |",
    ]
    assert capsys.readouterr().err == ""


def test_one_thread_fills_its_column_and_rows_with_no_figure_for_all_cores(run):
    assert run(ROWS, "--write", "--threads", "1") == [
        "| `both` | old | 9 s | 1 s | 9.0 | 12.0 | old |",
        "| no ratio | peer | 3.00 s | 250 ms | | 12.0 | equal |",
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


def test_rows_without_a_place_are_listed(run, capsys):
    assert run([Finding(work, 2, "found") for work in ("unknown", "twice", "`both`")], "--write") == []
    assert capsys.readouterr().err.splitlines() == [
        "not written to benchmarks.md: unknown (no rows have this name)",
        "not written to benchmarks.md: twice (2 rows have this name)",
        "not written to benchmarks.md: `both` (its table needs the columns One thread, Result)",
    ]


def test_a_run_that_stops_keeps_its_rows(run, capsys):
    def rows():
        yield from (Finding(work, 2, "found") for work in ("unknown", "new"))
        raise SystemExit("the two sides disagree")

    with pytest.raises(SystemExit):
        run(rows(), "--write")
    assert run([]) == ["| new | 2.00 s | | found |"]
    assert "unknown" in capsys.readouterr().err


def test_each_row_of_the_real_page_has_a_name_of_its_own():
    rows = tables.table_rows(tables.PAGE.read_text(encoding="utf-8").split("\n"))
    counts = Counter(cells["Work"] for _, cells in rows if "Work" in cells)
    assert len(counts) > 100
    assert [work for work, count in counts.items() if count > 1 or work.startswith("The same")] == []
