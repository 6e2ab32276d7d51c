import argparse
import importlib
from pathlib import Path

from benchmarks.report import HEADER

# Each module is imported only if it is asked for, because a peer's threads would disturb the others.
MODULES = {
    "chunk": "crfsuite",
    "ocr": "crfsuite",
    "perceptron": "crfsuite",
    **dict.fromkeys(("tagging", "sentence"), "tagging"),
    "standalone": "standalone",
    "losses": "losses",
    "linear": "losses",
    "svm": "losses",
    **dict.fromkeys(("potts", "potts_by_site"), "potts"),
    **dict.fromkeys(("covariance", "density_2d", "multilabel", "face_pose"), "no_partition"),
    **dict.fromkeys(("second_order", "gaussian_hmm"), "chains"),
    "scores": "pytorch_crf",
    **dict.fromkeys(("expectations", "minimum_risk"), "expectations"),
    "expansion": "stereo",
    "loopy": "stereo",
    "cold_start": "stereo",
    **dict.fromkeys(("volume", "grid_sweeps"), "grids"),
    **dict.fromkeys(("parity_code", "long_code"), "codes"),
    **dict.fromkeys(("spin_glass", "ising"), "spins"),
    "bif": "networks",
    "uai": "networks",
    "toulbar2": "map_search",
    "graph_limits": "graph_limits",
    "horses": "edges",
    "tagger": "edges",
    "vowels": "edges",
    **dict.fromkeys(("digits", "siamese", "faces", "ocr_net"), "nets"),
    **dict.fromkeys(("parabola", "regression", "circle", "boltzmann", "restoration"), "continuous"),
    **dict.fromkeys(("smoother", "kalman", "hmm_training"), "gaussians"),
    **dict.fromkeys(("ctc", "warp"), "lattices"),
    **dict.fromkeys(("mnist_epoch", "mnist_likelihood"), "boltzmann"),
    "alignments": "alignments",
    **dict.fromkeys(("cky", "grammar", "folding"), "charts"),
    "lattice_limits": "lattice_limits",
    **dict.fromkeys(("spoken_word", "hybrid", "semi_markov"), "speech"),
    **dict.fromkeys(("projective_trees", "spanning_trees", "assignment", "parser"), "trees"),
    **{
        name: f"unseen.{name}"
        for name in ("edit_distance", "change_points", "pitch", "convolutional_code", "latin_square")
    },
    **{name: f"unseen.{name}" for name in ("mixture", "topics", "ranking")},
    "reader": "reader",
    "start_up": "start_up",
    "editor": "editor",
    "scale": "scale",
    "machine": "machine",
    "limits": "chain_limits",
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Time ebmdsl beside its peers.")
    parser.add_argument("data", type=Path, help="the folder of data sets; see docs/benchmarks.md")
    parser.add_argument("--only", nargs="+", choices=MODULES, default=list(MODULES))
    parser.add_argument("--threads", type=int, help="default: all cores")
    options = parser.parse_args()
    if not options.data.is_dir():
        parser.error(f"there is no folder {options.data}")
    print(HEADER, flush=True)
    for name in options.only:
        benchmark = getattr(importlib.import_module(f"benchmarks.{MODULES[name]}"), name)
        for row in benchmark(options.data, options.threads):
            print(row, flush=True)
