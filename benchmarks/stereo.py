"""`models/stereo.ebm` on the Tsukuba pair: to a low energy beside PyMaxflow, a loopy iteration beside PGMax, and a
first run beside the released version."""

import functools
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import ebmdsl
from benchmarks.released import COMMIT, PRESENT_TREE, python_in, released_tree
from benchmarks.report import Finding, Row, in_fresh_process, peak_megabytes, require, side_by_side

MODEL = Path(__file__).parents[1] / "models" / "stereo.ebm"
BOUND = 1_125_632  # the limit of TRW-S's lower bound
LEVELS = np.arange(16)
SMOOTHNESS = 20 * np.minimum(abs(LEVELS[:, None] - LEVELS), 2)
SWAPPED = """
size H, W
input left[H, W] : real[3]
input right[H, W] : real[3]
output d[H, W] : 16
fn cost(i, j, k) = 765 if k > j else sum(abs(left[i, j] - right[i, j - k]))
fn step(a, b) = 0 if a == b else 20 if abs(a - b) == 1 else 40
factor match for j in W, i in H: cost(i, j, d[i, j])
factor across for i in H, j in W: step(d[i, j-1], d[i, j])
factor down for i in H, j in W: step(d[i-1, j], d[i, j])
"""


def read_pair(data):
    paths = {"left": "tsukuba/tsukuba-imL.png", "right": "tsukuba/tsukuba-imR.png"}
    return {name: np.asarray(Image.open(data / path).convert("RGB")) for name, path in paths.items()}


def match_costs(left, right):
    costs = np.full((*left.shape[:2], len(LEVELS)), 765)
    for d in LEVELS:
        costs[:, d:, d] = abs(left[:, d:].astype(int) - right[:, : left.shape[1] - d]).sum(2)
    return costs


def energy_of(labels, costs):
    labels = np.asarray(labels, int)
    edges = SMOOTHNESS[labels[:, 1:], labels[:, :-1]].sum() + SMOOTHNESS[labels[1:], labels[:-1]].sum()
    return int(np.take_along_axis(costs, labels[..., None], 2).sum() + edges)


def excess(energy):
    return f"{energy:,.0f} ({energy / BOUND - 1:.3%} over)"


def first_prediction(data, threads, inference):
    """For a fresh process, which has planned nothing yet. Building the kernels is off the clock."""
    pair, model = read_pair(data), ebmdsl.compile(MODEL, backend="c", threads=threads, inference=inference)
    model.predict([{name: image[:30, :30] for name, image in pair.items()}])
    start = time.perf_counter()
    (answer,) = model.predict([pair])
    return time.perf_counter() - start, answer["d"], answer.energy, answer.bound, peak_megabytes()


def expansion(data, threads):
    from maxflow.fastmin import aexpansion_grid_step

    pair = read_pair(data)
    costs = match_costs(**pair)
    unary, binary = costs.astype(float), SMOOTHNESS.astype(float)

    def their_run():
        """The time of the moves alone, up to the first that reaches the target or else the last that gains."""
        labels, spent, best, idle = unary.argmin(2).astype(np.int8), 0, (0, np.inf), 0
        while idle < len(LEVELS) and best[1] > 1.0023 * BOUND:
            for alpha in LEVELS.tolist():
                start = time.perf_counter()
                aexpansion_grid_step(alpha, unary, binary, labels)
                spent += time.perf_counter() - start
                energy = energy_of(labels, costs)
                best, idle = ((spent, energy), 0) if energy < best[1] else (best, idle + 1)
                if energy <= 1.0023 * BOUND:
                    break
        return best

    def our_energy(iterations):
        model = ebmdsl.compile(MODEL, threads=threads, inference=ebmdsl.Inference(iterations=iterations))
        return model.predict([pair])[0].energy

    enough = next(count for count in range(15, 100) if our_energy(count) <= 1.0023 * BOUND)
    theirs, ours, defaults = [], [], []
    for _ in range(5):
        theirs.append(their_run())
        ours.append(in_fresh_process(first_prediction, data, threads, ebmdsl.Inference(iterations=enough)))
        defaults.append(in_fresh_process(first_prediction, data, threads, "auto"))
    for _, labels, energy, *_ in (ours[0], defaults[0]):
        require(energy_of(labels, costs) == energy, "our energy is not that of our labels")
    their_time, our_time, default_time = (statistics.median(run[0] for run in own) for own in (theirs, ours, defaults))
    agreement = f"energy {excess(theirs[0][1])}, {excess(ours[0][2])} after {enough} iterations"
    yield Row("Tsukuba, to 0.23% over the bound", "PyMaxflow", their_time, our_time, agreement)
    *_, energy, bound, peak = defaults[0]
    result = f"energy {excess(energy)}; our own bound {bound:,.0f}; our peak memory {peak:.0f} MB"
    yield Finding("Tsukuba, with default settings", default_time, result)


def cold_start(data, threads):
    """`ebmdsl predict` as a whole process with an empty cache, beside the released version."""
    with released_tree() as released, tempfile.TemporaryDirectory() as folder:
        np.savez(pair := Path(folder, "pair.npz"), **{name: image[None] for name, image in read_pair(data).items()})
        Path(folder, "swapped.ebm").write_text(SWAPPED)
        options = ["--data", pair, *(["--threads", threads] if threads else [])]

        def run(tree, model):
            with tempfile.TemporaryDirectory() as cache:
                start = time.perf_counter()
                printed = python_in(tree, "-m", "ebmdsl", "predict", model, *options, EBMDSL_CACHE=cache)
                return time.perf_counter() - start, json.loads(printed)["d"]

        for name, model in [("`stereo`", MODEL), ("`stereo` written another way", Path(folder, "swapped.ebm"))]:
            # The first round is dropped, since Python compiles the released version's modules in it.
            _, *rounds = ([run(tree, model) for tree in (released, PRESENT_TREE)] for _ in range(4))
            (_, their_labels), (_, our_labels) = rounds[0]
            require(their_labels == our_labels, "the two versions print other labels")
            times = (statistics.median(seconds for seconds, _ in runs) for runs in zip(*rounds, strict=True))
            agreement = f"the same labels, with the energy {energy_of(our_labels, match_costs(**read_pair(data))):,}"
            yield Row(f"A first `ebmdsl predict` of {name} on Tsukuba", f"ebmdsl at {COMMIT}", *times, agreement)


def loopy(data, threads):
    if threads == 1:
        os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
    from pgmax import fgraph, fgroup, infer, vgroup

    pair = read_pair(data)
    costs = match_costs(**pair)
    height, width, _ = costs.shape
    cells = vgroup.NDVarArray(num_states=len(LEVELS), shape=(height, width))
    graph = fgraph.FactorGraph(variable_groups=cells)
    pairs = [[cells[i, j], cells[i, j + 1]] for i in range(height) for j in range(width - 1)]
    pairs += [[cells[i, j], cells[i + 1, j]] for i in range(height - 1) for j in range(width)]
    graph.add_factors(fgroup.PairwiseFactorGroup(pairs, log_potential_matrix=-SMOOTHNESS.astype(float)))
    peer = infer.build_inferer(graph.bp_state, backend="bp")
    start, packed = peer.init(evidence_updates={cells: -costs.astype(float)}), ebmdsl.compile(MODEL).read([pair])

    def theirs(iterations):
        result = peer.run(start, num_iters=iterations, damping=0.5, temperature=0.0)
        result.ftov_msgs.block_until_ready()
        return result

    @functools.cache
    def our_model(iterations):
        options = ebmdsl.Inference("loopy", iterations, damping=0.5, tolerance=0, schedule="parallel", polish=False)
        return ebmdsl.compile(MODEL, backend="c", threads=threads, inference=options)

    def ours(iterations):
        return our_model(iterations).predict(packed)[0]

    # The difference between a long run and a short one leaves out what either side does once. Ours must be longer to
    # stand out from that, and so it also pays for decoding after every tenth iteration.
    many, very_many = 9, 49
    short = side_by_side(lambda: theirs(1), lambda: ours(1), rounds=3)
    long = side_by_side(lambda: theirs(many), lambda: ours(very_many), rounds=2)
    their_time, our_time = (long[0] - short[0]) / (many - 1), (long[1] - short[1]) / (very_many - 1)
    require(not ours(very_many).converged, "our long run stopped early")
    their_labels = np.asarray(infer.decode_map_states(peer.get_beliefs(theirs(many)))[cells])
    same, energies = (their_labels == ours(many)["d"]).mean(), (energy_of(their_labels, costs), ours(many).energy)
    require(same > 0.8 and energies[1] < 1.01 * energies[0], f"{same:.0%} of the labels agree; energies {energies}")
    agreement = f"after {many}: energy {energies[0]:,}, {energies[1]:,.0f}; {same:.0%} of the labels the same"
    yield Row("Tsukuba, one loopy min-sum iteration", "PGMax", their_time, our_time, agreement)
