"""Putting measured rows into the tables of docs/benchmarks.md.

A row is found by its first cell, and its other cells by their headings. So the page decides what is recorded: a table
with no column for all cores holds work that only runs on one thread.
"""

from pathlib import Path

from benchmarks.report import Finding, duration

PAGE = Path(__file__).parents[1] / "docs/benchmarks.md"
ONE_THREAD, GAIN = "One thread", "Gain"


def write(all_cores, one_thread, path):
    """Put the rows of a benchmark's two runs into the page. Returns a message for each row that has no place."""
    lines, unplaced = path.read_text(encoding="utf-8").split("\n"), []
    parallel, serial = ({row.work: row for row in rows} for rows in (all_cores, one_thread))
    for work in parallel | serial:
        places = [(number, cells) for number, cells in table_rows(lines) if cells.get("Work") == work]
        try:
            if len(places) != 1:
                raise LookupError(f"{len(places) or 'no'} rows have this name")
            ((number, cells),) = places
            cells = _updated(cells, parallel.get(work), serial.get(work))
            lines[number] = "|" + "".join(f" {cell} |" if cell else " |" for cell in cells.values())
        except LookupError as error:
            unplaced.append(f"not written to {path.name}: {work} ({error})")
    path.write_text("\n".join(lines), encoding="utf-8")
    return unplaced


def _updated(cells, parallel, serial):
    """A line's cells, given its row from all cores and from one thread. Either may be None."""
    all_cores, figure, details = _cells(parallel or serial)
    if not details.keys() <= cells.keys():
        raise LookupError(f"its table needs the columns {', '.join(details)}")
    if parallel and all_cores in cells:
        new = {all_cores: figure} | details
    elif not serial:
        raise LookupError(f"its table needs the column {all_cores}")
    elif not cells.get(all_cores):  # the times and answers beside a figure for all cores belong to it
        new = _cells(serial)[2]
    else:
        new = {}
    if serial:
        new[ONE_THREAD] = _cells(serial)[1]
    if parallel and serial and parallel.our_seconds:
        new[GAIN] = f"{serial.our_seconds / parallel.our_seconds:.1f}"
    return {heading: new.get(heading, cell) for heading, cell in cells.items()}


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
        return "All cores", duration(row.our_seconds), {"Result": row.result}
    times = {"Its time": duration(row.peer_seconds), "ebmdsl": duration(row.our_seconds)}
    return "Ratio", row.ratio, {"Peer": row.peer, **times, "Answers: the peer's, ours": row.agreement}
