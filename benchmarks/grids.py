"""Segmenting a noisy volume by a graph cut, beside PyMaxflow: from the array of intensities to the labels.

Also ten iterations of message passing on a volume and a torus, beside the released version.
"""

import json
import statistics
import time

import numpy as np

from benchmarks.released import COMMIT, PRESENT_TREE, python_in, released_tree
from benchmarks.report import Row, in_fresh_process, peak_megabytes, require

SIDE, NOISE, RUNS = 128, 0.7, 5
DECLARATIONS = """
size X, Y, Z
input  v[X, Y, Z] : real
output s[X, Y, Z] : 2
fn w(a, b) = 0.3 + 1.0 * exp(-(a - b) ** 2 / 2)
"""
MODELS = {
    "products that look ahead": """
factor data for i in X, j in Y, k in Z: (v[i,j,k] - s[i,j,k]) ** 2
factor dx for i in X, j in Y, k in Z: 0.5*w(v[i,j,k], v[i+1,j,k]) * (s[i,j,k] != s[i+1,j,k])
factor dy for i in X, j in Y, k in Z: 0.5*w(v[i,j,k], v[i,j+1,k]) * (s[i,j,k] != s[i,j+1,k])
factor dz for i in X, j in Y, k in Z: 0.5*w(v[i,j,k], v[i,j,k+1]) * (s[i,j,k] != s[i,j,k+1])
""",
    "conditions that look back, in other orders": """
fn cut(i, j, k, a, b, c) = w(v[i,j,k], v[a,b,c]) / 2 if s[a,b,c] != s[i,j,k] else 0
factor data for k in Z, j in Y, i in X: (v[i,j,k] - 1) ** 2 if s[i,j,k] == 1 else v[i,j,k] ** 2
factor dz for i in X, j in Y, k in Z where k > 0: cut(i, j, k, i, j, k-1)
factor dy for j in Y - 1, i in X, k in Z: cut(i, j+1, k, i, j, k)
factor dx for i in X, j in Y, k in Z: cut(i, j, k, i-1, j, k)
""",
    "a loop over the neighbours": """
const D = [[1, 0, 0], [0, 1, 0], [0, 0, 1]]
fn cut(i, j, k, a, b, c) = w(v[i,j,k], v[a,b,c]) / 2 * abs(s[i,j,k] - s[a,b,c])
factor data: sum((v - s) ** 2)
factor smooth for i in X, j in Y, k in Z, d in 3: cut(i, j, k, i + D[d,0], j + D[d,1], k + D[d,2])
""",
}
TORUS = """
size X, Y
input v[X, Y] : real
domain Spin = {-1, +1}
output s[X, Y] : Spin
factor field for i in X, j in Y: (v[i, j] - 1.5) * s[i, j]
factor across for i in X, j in Y: -0.4 * s[i, j] * s[i, (j + 1) % Y]
factor down for i in X, j in Y: -0.4 * s[i, j] * s[(i + 1) % X, j]
"""
# Prints the seconds of the second of two predictions, its energy, and the peak memory in kB.
SWEEPS = """
import json, sys, time, numpy, ebmdsl
source, method, shape, threads = json.loads(sys.argv[1])
model = ebmdsl.compile(source=source, threads=threads, inference=ebmdsl.Inference(method, iterations=10))
data = [{"v": 3 * numpy.random.default_rng(0).random(shape, "float32")}]
for _ in range(2):
    start = time.perf_counter()
    energy = model.predict(data)[0].energy
peak = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(json.dumps([time.perf_counter() - start, energy, peak]))
"""


def noisy_volume(side):
    """A ball and a wavy slab of ones among zeros, with Gaussian noise."""
    x, y, z = np.ogrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j, -1 : 1 : side * 1j]
    volume = np.random.default_rng(0).standard_normal((side,) * 3, np.float32) * np.float32(NOISE)
    return volume + ((x * x + y * y + z * z < 0.4) | (abs(z - 0.7 - 0.1 * np.sin(6 * x) * np.cos(5 * y)) < 0.1))


def weights(v, axis):
    """Of the edge from each voxel to the next along the axis."""
    return 0.15 + 0.5 * np.exp(-0.5 * np.diff(v, axis=axis) ** 2)


def energy_of(labels, v):
    v = v.astype(float)
    return ((v - labels) ** 2).sum() + sum(weights(v, axis)[np.diff(labels, axis=axis) != 0].sum() for axis in range(3))


def their_cut(v):
    import maxflow

    graph = maxflow.Graph[float](v.size, 3 * v.size)
    nodes = graph.add_grid_nodes(v.shape)
    for axis in range(3):
        structure, padding = np.zeros((3, 3, 3)), [(0, int(other == axis)) for other in range(3)]
        structure[tuple(1 + (other == axis) for other in range(3))] = 1
        graph.add_grid_edges(nodes, np.pad(weights(v, axis), padding), structure, symmetric=True)
    graph.add_grid_tedges(nodes, (v - 1) ** 2, v**2)
    graph.maxflow()
    return graph.get_grid_segments(nodes)


def one_run(source, threads, as_arrays):
    """For a fresh process: the seconds, the peak memory and the energy. An untimed first run builds the kernels."""
    v, cut = noisy_volume(SIDE), their_cut
    if source:
        import ebmdsl

        model = ebmdsl.compile(source=DECLARATIONS + source, threads=threads)

        def cut(v):
            answers = model.predict([{"v": v}], arrays=as_arrays)
            return answers["s"].reshape(v.shape) if as_arrays else answers[0]["s"]

    cut(v)
    start = time.perf_counter()
    labels = cut(v)
    seconds, peak = time.perf_counter() - start, peak_megabytes()
    return seconds, peak, energy_of(np.asarray(labels, np.int8), v)


def volume(data, threads):
    first, *others = MODELS
    cases = [(None, False), (first, True), *((name, False) for name in (first, *others))]
    runs = [[in_fresh_process(one_run, MODELS.get(name), threads, flag) for name, flag in cases] for _ in range(RUNS)]
    (their_time, their_peak, their_energy), *ours = (
        map(statistics.median, zip(*case, strict=True)) for case in zip(*runs, strict=True)
    )
    for (name, as_arrays), (seconds, peak, energy) in zip(cases[1:], ours, strict=True):
        require(abs(energy - their_energy) < 1e-8 * their_energy, f"the energies are {their_energy} and {energy}")
        work = f"A cut of {SIDE}³ voxels, written as {name}, to {'an array' if as_arrays else 'lists'}"
        agreement = f"energy {their_energy:,.2f}, {energy:,.2f}; peak memory {their_peak:.0f} MB, {peak:.0f} MB"
        yield Row(work, "PyMaxflow", their_time, seconds, agreement)


def grid_sweeps(data, threads):
    four_labels = DECLARATIONS.replace(": 2", ": 4")
    potts = {name: text.replace("abs(s[i,j,k] - s[a,b,c])", "(s[i,j,k] != s[a,b,c])") for name, text in MODELS.items()}
    cases = [
        (f"TRW-S on 80³ voxels with 4 labels, written as {name}", four_labels + potts[name], "trws", (80,) * 3)
        for name in ("products that look ahead", "a loop over the neighbours")
    ]
    cases.append(("Loopy min-sum on a torus of 512² spins", TORUS, "loopy", (512, 512)))
    with released_tree() as released:
        for work, *job in cases:
            theirs, ours = (
                json.loads(python_in(tree, "-c", SWEEPS, json.dumps([*job, threads])))
                for tree in (released, PRESENT_TREE)
            )
            require(abs(theirs[1] - ours[1]) < 1e-3 * abs(ours[1]), f"the energies are {theirs[1]} and {ours[1]}")
            agreement = f"energy {theirs[1]:,.0f}, {ours[1]:,.0f}; peak memory {theirs[2] >> 10} MB, {ours[2] >> 10} MB"
            yield Row(f"{work}, 10 iterations", f"ebmdsl at {COMMIT}", theirs[0], ours[0], agreement)
