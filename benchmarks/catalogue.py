"""Every benchmark, and how a whole run measures it.

A benchmark is a generator `NAME(data, threads)` of rows, in one of this folder's modules.
"""

from dataclasses import dataclass

ALL_CORES, ONE_THREAD = None, 1


@dataclass(frozen=True)
class Benchmark:
    module: str
    threads: tuple[int | None, ...] = (ALL_CORES, ONE_THREAD)  # it runs once with each
    needs_idle_machine: bool = True


def _entries(names_by_module, **how):
    return {
        name: Benchmark(f"benchmarks.{module}", **how)
        for module, names in names_by_module.items()
        for name in names.split()
    }


_UNSEEN = "edit_distance change_points pitch convolutional_code latin_square mixture topics ranking"
_BESIDE_A_PEER = {
    "crfsuite": "chunk ocr perceptron",
    "tagging": "tagging sentence",
    "losses": "linear svm",
    "potts": "potts potts_by_site",
    "boltzmann": "mnist_epoch",
    "chains": "second_order gaussian_hmm",
    "nets": "digits",
    "pytorch_crf": "scores",
    "expectations": "expectations",
    "stereo": "expansion loopy cold_start",
    "grids": "volume grid_sweeps",
    "networks": "bif",
    "codes": "parity_code",
    "spins": "spin_glass",
    "continuous": "restoration small_steps",
    "gaussians": "smoother hmm_training",
    "lattices": "ctc warp",
    "alignments": "alignments",
    "charts": "cky grammar folding",
    "trees": "projective_trees spanning_trees assignment",
    **{f"unseen.{name}": name for name in _UNSEEN.split()},
}
_ON_ALL_CORES = {"map_search": "toulbar2", "networks": "uai", "scale": "scale"}
_ON_ONE_THREAD = {
    "standalone": "standalone",
    "codes": "long_code",
    "start_up": "start_up",
    "editor": "editor",
    "machine": "machine",
    "chain_limits": "limits",
    "graph_limits": "graph_limits",
    "lattice_limits": "lattice_limits",
    "growth": "growth",
}
# These measure what a model learns. Their times are only a guide, so they run side by side, with the longest first.
_OF_ACCURACY = {
    "reader": "reader",
    "edges": "horses tagger vowels",
    "no_partition": "density_2d face_pose covariance multilabel",
    "speech": "spoken_word hybrid semi_markov",
    "continuous": "parabola circle boltzmann regression",
    "nets": "siamese faces ocr_net",
    "boltzmann": "mnist_likelihood",
    "expectations": "minimum_risk",
    "gaussians": "kalman",
    "trees": "parser",
    "losses": "losses",
    "spins": "ising",
}
BENCHMARKS = (
    _entries(_BESIDE_A_PEER)
    | _entries(_ON_ALL_CORES, threads=(ALL_CORES,))
    | _entries(_ON_ONE_THREAD, threads=(ONE_THREAD,))
    | _entries(_OF_ACCURACY, threads=(ONE_THREAD,), needs_idle_machine=False)
)
