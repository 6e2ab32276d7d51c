import argparse
import importlib
import sys
from pathlib import Path

from benchmarks import tables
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


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Time ebmdsl beside its peers.")
    parser.add_argument("data", type=Path, help="the folder of data sets; see docs/benchmarks.md")
    parser.add_argument("--only", nargs="+", choices=MODULES, default=list(MODULES))
    parser.add_argument("--threads", type=int, help="default: all cores")
    parser.add_argument("--write", action="store_true", help="put the figures into the tables of docs/benchmarks.md")
    options = parser.parse_args(arguments)
    if not options.data.is_dir():
        parser.error(f"there is no folder {options.data}")
    if options.write and options.threads not in (None, 1):
        parser.error("the tables have figures for all cores and for one thread, so --write takes only --threads 1")
    print(HEADER, flush=True)
    unplaced = []
    try:
        for name in options.only:
            benchmark = getattr(importlib.import_module(f"benchmarks.{MODULES[name]}"), name)
            for row in benchmark(options.data, options.threads):
                print(row, flush=True)
                # Each row is written at once, so a run that stops keeps what it has measured.
                try:
                    if options.write:
                        tables.write(row, tables.PAGE, one_thread=options.threads == 1)
                except LookupError as error:
                    unplaced.append(f"not written to {tables.PAGE.name}: {row.work} ({error})")
    finally:
        for message in unplaced:
            print(message, file=sys.stderr)


if __name__ == "__main__":
    main()
