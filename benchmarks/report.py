"""One row of results, and the table of them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    work: str
    peer: str
    peer_seconds: float
    our_seconds: float
    agreement: str  # what both sides found

    def __str__(self):
        times = " | ".join(_duration(seconds) for seconds in (self.peer_seconds, self.our_seconds))
        ratio = self.peer_seconds / self.our_seconds
        return f"| {self.work} | {self.peer} | {times} | {ratio:.1f} | {self.agreement} |"


HEADER = "| Work | Peer | Its time | ebmdsl | Ratio | Answers: the peer's, ours |\n|---|---|---|---|---|---|"


def _duration(seconds):
    return f"{seconds:.2f} s" if seconds >= 0.5 else f"{1000 * seconds:.3g} ms"


def require(condition, problem):
    if not condition:
        raise SystemExit(f"the two sides disagree: {problem}")
