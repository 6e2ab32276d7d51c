"""The best configuration that ten seconds find in each of five UAI models, beside toulbar2."""

import math
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import ebmdsl
from benchmarks.report import Row, in_fresh_process, require

SECONDS = 10


@dataclass(frozen=True)
class Problem:
    """A UAI file with its evidence, read by neither side's code."""

    counts: list
    scopes: list
    tables: list
    evidence: dict

    @staticmethod
    def read(path):
        words = iter(path.read_text().split()[1:])

        def listed(kind):
            return [kind(next(words)) for _ in range(int(next(words)))]

        counts = listed(int)
        scopes = [listed(int) for _ in range(int(next(words)))]
        observed = list(map(int, Path(f"{path}.evid").read_text().split()[1:]))
        evidence = dict(zip(observed[::2], observed[1::2], strict=True))
        return Problem(counts, scopes, [listed(float) for _ in scopes], evidence)

    def log10_weight(self, labels):
        require(all(labels[v] == state for v, state in self.evidence.items()), "an answer ignores the evidence")
        weights = []
        for scope, table in zip(self.scopes, self.tables, strict=True):
            entry = 0
            for v in scope:
                entry = entry * self.counts[v] + labels[v]
            weights.append(table[entry])
        return math.fsum(map(math.log10, weights)) if all(weights) else -math.inf

    def with_evidence_as_factors(self):
        """In the UAI format."""
        scopes = self.scopes + [[v] for v in self.evidence]
        clamps = [[int(k == state) for k in range(self.counts[v])] for v, state in self.evidence.items()]
        lines = [[len(self.counts), *self.counts], [len(scopes)]]
        lines += [[len(own), *own] for own in scopes + self.tables + clamps]
        return "MARKOV\n" + "".join(" ".join(map(repr, line)) + "\n" for line in lines)


def theirs(path):
    """The labels, whether they are proven best, and the seconds taken. Reading is off the clock on both sides."""
    import pytoulbar2

    solver = pytoulbar2.CFN()
    with tempfile.TemporaryDirectory() as folder:
        (copy := Path(folder, path.name)).write_text(Problem.read(path).with_evidence_as_factors())
        solver.Read(str(copy))
    start = time.perf_counter()
    found = solver.Solve(timeLimit=SECONDS)
    seconds = time.perf_counter() - start
    return found and list(found[0]), seconds < SECONDS, seconds


def ours(path, threads):
    network, evidence = ebmdsl.load_network(path, backend="c", threads=threads), Problem.read(path).evidence
    network.solve("MAP", evidence, time_limit=1e-3)  # builds the kernels
    start = time.perf_counter()
    solution = network.solve("MAP", evidence, time_limit=SECONDS)
    return list(solution.assignment.values()), solution.exact, time.perf_counter() - start


def toulbar2(data, threads):
    for path in sorted((data / "uai/map-mmap").glob("*.uai")):
        problem, runs = Problem.read(path), (in_fresh_process(theirs, path), in_fresh_process(ours, path, threads))
        scores = [problem.log10_weight(labels) if labels else -math.inf for labels, _, _ in runs]
        found = [f"{score:.4f}{' (proven)' * run[1]}" for score, run in zip(scores, runs, strict=True)]
        verdict = "the same" if abs(scores[1] - scores[0]) < 1e-6 else "better" if scores[1] > scores[0] else "WORSE"
        agreement = f"log10 weight {', '.join(found)}: ours is {verdict}"
        yield Row(f"MAP of `{path.stem}`, within {SECONDS} s", "toulbar2", runs[0][2], runs[1][2], agreement)
