"""All marginals of Bayesian networks beside pyAgrum, and the UAI models against their reference values."""

import csv
import time
from pathlib import Path

import numpy as np

import ebmdsl
from benchmarks.report import Finding, Row, in_fresh_process, peak_megabytes, require, side_by_side
from ebmdsl.inference.graph import elimination_plans as planning


def compare_marginals(path, threads):
    import pyagrum

    peer, network = pyagrum.loadBN(str(path)), ebmdsl.load_network(path, backend="c", threads=threads)

    def theirs():
        engine = pyagrum.LazyPropagation(peer)
        if threads:
            engine.setNumberOfThreads(threads)
        engine.makeInference()
        return {name: engine.posterior(name).toarray() for name in peer.names()}

    def ours():
        planning.cache.clear()  # the peer builds its junction tree each time too
        return network.solve("MAR").marginals

    expected, found = theirs(), ours()
    error = max(np.abs(expected[name] - found[name]).max() for name in expected)
    require(error < 1e-6, f"the marginals of {path.stem} differ by {error}")
    return Row(f"All marginals of `{path.stem}`", "pyAgrum", *side_by_side(theirs, ours), f"within {error:.0e}")


def bif(data, threads):
    return (
        compare_marginals(data / f"bif/{name}.bif", threads)
        for name in ("alarm", "insurance", "hailfinder", "win95pts")
    )


def solve_all_tasks(path, threads):
    """For a fresh process, so that the peak memory is this model's."""
    network, evidence, start = (
        ebmdsl.load_network(path, backend="c", threads=threads),
        Path(f"{path}.evid"),
        time.perf_counter(),
    )
    solutions = [network.solve(task, evidence if evidence.exists() else None) for task in ("PR", "MAP", "MAR")]
    require(abs(network.solve("PR", solutions[1].assignment).log10 - solutions[1].log10) < 1e-4, f"the MAP of {path}")
    return solutions, time.perf_counter() - start, peak_megabytes()


def uai(data, threads):
    errors, times, peaks = {"PR": [], "MAP": [], "MAR": []}, [], []
    for row in csv.DictReader((data / "uai/index.tsv").read_text().splitlines(), delimiter="\t"):
        path = data / "uai" / row["file"]
        (total, best, marginals), seconds, peak = in_fresh_process(solve_all_tasks, path, threads)
        if not row["exact_log10_Z"]:
            values = [f"{s.task} {s.log10:.3f}, {'exact' if s.exact else 'approximate'}" for s in (total, best)]
            yield Finding(f"PR, MAP and MAR of `{path.stem}`", seconds, f"{'; '.join(values)}; {peak:.0f} MB")
            continue
        require(total.exact and best.exact and marginals.exact, f"{path.stem} is not solved exactly")
        errors["PR"].append(abs(total.log10 - float(row["exact_log10_Z"])))
        errors["MAP"].append(abs(best.log10 - float(row["exact_log10_MAP"])))
        if (reference := Path(f"{path}.MAR")).exists():
            words = np.concatenate([[len(own), *own] for own in marginals.marginals.values()])
            errors["MAR"].append(np.abs(words - np.array(reference.read_text().split()[2:], float)).max())
        times.append(seconds)
        peaks.append(peak)
    require(all(max(own) < 1e-4 for own in errors.values()), f"the errors are {errors}")
    worst = ", ".join(f"{task} {max(own):.0e}" for task, own in errors.items())
    result = f"largest errors: {worst}; largest peak memory {max(peaks):.0f} MB"
    yield Finding(f"PR, MAP and MAR of the {len(times)} UAI models with exact values", sum(times), result)
