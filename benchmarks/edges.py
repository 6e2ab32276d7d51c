"""What the graphs of some bundled models gain on held-out data. Training has its default settings."""

import time
from pathlib import Path

import numpy as np

import ebmdsl
from benchmarks.report import Finding

MODELS = Path(__file__).parents[1] / "models"


def trained(name, data, threads, **consts):
    model, start = ebmdsl.compile(MODELS / f"{name}.ebm", threads=threads, consts=consts), time.perf_counter()
    model.fit(data)
    return model, time.perf_counter() - start


def horses(data, threads):
    with np.load(data / "horses/horses64.npz") as arrays:
        order = np.random.default_rng(0).permutation(len(arrays["y"]))
        training, test = ({name: arrays[name][part] for name in "xy"} for part in np.split(order, [200]))
    for edges in (0, 1):
        model, seconds = trained("horses", training, threads, edges=edges)
        found = np.array([answer["y"] for answer in model.predict(test)])
        overlap = (found & test["y"]).sum() / (found | test["y"]).sum()
        result = f"accuracy {(found == test['y']).mean():.4f}; intersection over union {overlap:.4f}"
        yield Finding(f"Training `horses` {'with' if edges else 'without'} its edges", seconds, result)


def tagger(data, threads):
    training, test = (data / f"ud-ewt/en_ewt-ud-{part}.conllu.gz" for part in ("dev", "test"))
    for edges in (0, 1):
        model, seconds = trained("tree_tagger", training, threads, edges=edges)
        result = f"accuracy {model.evaluate(test)['accuracy']:.4f}"
        yield Finding(f"Training `tree_tagger` {'with' if edges else 'without'} its edges", seconds, result)


def vowels(data, threads):
    model, seconds = trained("vowels", data / "japanese-vowels/train.npz", threads)
    least, summed = (model.evaluate(data / "japanese-vowels/test.npz", latents=way) for way in ("min", "sum"))
    result = f"accuracy {least['accuracy']:.4f} with latents minimised, {summed['accuracy']:.4f} summed out"
    yield Finding("Training `vowels`", seconds, result)
