"""Putting measured rows into the tables of docs/benchmarks.md.

A row is found by its first cell, and its other cells by their headings. So the page decides what is recorded: a table
with no column for all cores holds work that only runs on one thread.
"""

from pathlib import Path

from benchmarks.report import Finding, duration

PAGE = Path(__file__).parents[1] / "docs/benchmarks.md"
ONE_THREAD = "One thread"


def write(row, path, one_thread):
    """Update the one line of the page that `row` belongs to. Raises LookupError, with the reason, if there is none."""
    lines = path.read_text(encoding="utf-8").split("\n")
    places = [(number, cells) for number, cells in table_rows(lines) if cells.get("Work") == row.work]
    if len(places) != 1:
        raise LookupError(f"{len(places) or 'no'} rows have this name")
    ((number, cells),) = places
    all_cores, figure, details = _cells(row)
    if not {ONE_THREAD, *details} <= cells.keys():
        raise LookupError(f"its table needs the columns {', '.join([ONE_THREAD, *details])}")
    if one_thread:
        # The times and answers beside a figure for all cores belong to that figure.
        cells |= {ONE_THREAD: figure} | ({} if cells.get(all_cores) else details)
    elif all_cores in cells:
        cells |= {all_cores: figure} | details
    lines[number] = "|" + "".join(f" {cell} |" if cell else " |" for cell in cells.values())
    path.write_text("\n".join(lines), encoding="utf-8")


def table_rows(lines):
    """For each row of each Markdown table, its line's index and its cells by heading."""
    headings = None
    for number, line in enumerate(lines):
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if not line.startswith("|"):
            headings = None
        elif headings is None:
            headings = cells
        elif len(cells) == len(headings) and not line.startswith("|-"):
            yield number, dict(zip(headings, cells, strict=True))


def _cells(row):
    """The heading for the row's figure on all cores; the figure; and the other cells, by heading."""
    if isinstance(row, Finding):
        return "All cores", duration(row.seconds), {"Result": row.result}
    times = {"Its time": duration(row.peer_seconds), "ebmdsl": duration(row.our_seconds)}
    return "Ratio", row.ratio, {"Peer": row.peer, **times, "Answers: the peer's, ours": row.agreement}
