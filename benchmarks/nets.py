"""The bundled models that hold nets, on real data. The classifier is timed beside the same network in PyTorch."""

import ast
import re
import time
from pathlib import Path

import numpy as np

import ebmdsl
from benchmarks.report import Finding, Row, require
from ebmdsl.backends.cores import available_cores
from ebmdsl.learn.stochastic import max_rate_for_nets

MODELS = Path(__file__).parents[1] / "models"
PATCH, SCENE = 19, 39


def trained(name, data, threads, **options):
    model, start = ebmdsl.compile(MODELS / f"{name}.ebm", threads=threads), time.perf_counter()
    model.fit(data, **options)
    return model, time.perf_counter() - start


def arrays(path):
    with np.load(path) as stored:
        return dict(stored)


def digits(data, threads):
    """Whole runs, so ours includes its checks and its trial of the rate, which PyTorch is spared."""
    from benchmarks.pytorch_digits import TorchDigits

    training, test = (arrays(data / f"mnist/{name}.npz") for name in ("train5k", "t10k"))
    model = ebmdsl.compile(MODELS / "digits.ebm", threads=threads)
    glyphs = ast.literal_eval(re.search(r"glyph = (.*?]])", (MODELS / "digits.ebm").read_text(), re.DOTALL)[1])
    peer = TorchDigits(model, glyphs, training, threads or available_cores())
    (their_loss, their_slopes), (our_loss, our_slopes) = peer.loss_and_grad(), model.loss_and_grad(training)
    require(abs(their_loss - our_loss) < 1e-4 * our_loss, f"the losses are {their_loss} and {our_loss}")
    for name, slope in their_slopes.items():
        require(np.abs(slope - our_slopes[name]).max() < 1e-3 * np.abs(slope).max(), f"the gradients of {name}")
    # What `fit` chooses for this model and data.
    epochs, batch_size, rate = 38, 64, max_rate_for_nets(sum(own.size for own in our_slopes.values()), 3000)
    their_epochs, their_times, pause = peer.epochs(epochs, batch_size, rate), [], 0.1

    def their_turn(record):
        """So that a slow spell of the machine hits both."""
        start = time.perf_counter()
        next(their_epochs)
        their_times.append(time.perf_counter() - start)
        time.sleep(pause)  # until its threads stop spinning

    start = time.perf_counter()
    require(len(model.fit(training, callback=their_turn)) == epochs, "the runs are not equally long")
    ours = time.perf_counter() - start - sum(their_times) - epochs * pause
    agreement = (
        f"first loss {their_loss:.5f}, {our_loss:.5f}; "
        f"test accuracy {peer.accuracy(test):.4f}, {model.evaluate(test)['accuracy']:.4f}"
    )
    yield Row("An epoch of `digits`", "PyTorch", sum(their_times) / epochs, ours / epochs, agreement)


def equal_error_rate(distances, same):
    """Where as large a share of the true pairs is rejected as of the false ones is accepted."""
    ranked = same[np.argsort(distances)].astype(bool)
    accepted, rejected = np.cumsum(~ranked) / (~ranked).sum(), 1 - np.cumsum(ranked) / ranked.sum()
    return np.maximum(accepted, rejected).min()


def portraits(data):
    """At half the size: [person, picture, 56, 46]."""
    return arrays(data / "faces/orl.npz")["x"].reshape(40, 10, 56, 2, 46, 2).mean((3, 5), dtype=np.float32)


def training_pairs(people, count, random):
    """Half are of one person. Each picture is moved by a few pixels, and half of them are mirrored."""
    same, first = random.integers(2, size=count), random.integers(len(people), size=count)
    second = (first + (1 - same) * random.integers(1, len(people), count)) % len(people)
    padded = np.pad(people, [(0, 0), (0, 0), (2, 2), (2, 2)], "edge")

    def picture(person):
        (top, left), way = random.integers(5, size=2), random.choice([1, -1])
        return padded[person, random.integers(10), top : top + 56, left : left + 46][:, ::way]

    return {"a": np.array([*map(picture, first)]), "b": np.array([*map(picture, second)]), "same": same}


def error_rates(model, people):
    """The model's and that of the distance between pixels, over every pair of pictures."""
    pictures = people.reshape(-1, 56, 46)
    first, second = np.triu_indices(len(pictures), 1)
    a, b, same = pictures[first], pictures[second], first // 10 == second // 10
    distances = model.energy({"a": a, "b": b, "same": np.ones(len(a), int)})
    return equal_error_rate(distances, same), equal_error_rate(((a - b) ** 2).sum((1, 2)), same)


def siamese(data, threads):
    known, strangers = np.split(portraits(data), [30])
    model, seconds = trained("siamese", training_pairs(known, 8000, np.random.default_rng(0)), threads)
    ours, pixels = error_rates(model, strangers)
    result = f"equal error rate {ours:.4f} on ten other people; pixel distance {pixels:.4f}"
    yield Finding("Training `siamese` on 30 people", seconds, result)


def scenes(faces, others, count, random):
    """Mosaics of other things, and the corner of one more patch in each: a face in half, so seams tell nothing."""
    tiles = others[random.integers(len(others), size=(count, 3, 3))]
    mosaics = tiles.transpose(0, 1, 3, 2, 4).reshape(count, 3 * PATCH, 3 * PATCH)
    cuts = random.integers(3 * PATCH - SCENE + 1, size=(count, 2))
    x = np.array([own[top : top + SCENE, left : left + SCENE] for own, (top, left) in zip(mosaics, cuts, strict=True)])
    face, corners = np.arange(count) % 2, random.integers(SCENE - PATCH + 1, size=(count, 2))
    for scene, has_face, (top, left) in zip(x, face, corners, strict=True):
        scene[top : top + PATCH, left : left + PATCH] = random.choice(faces if has_face else others)
    return {"x": x, "face": face}, corners


def detection(model, test, corners):
    """The accuracy; and for each face, how many pixels off the best window is, along the worse axis."""
    accuracy, has_face = model.evaluate(test)["accuracy"], test["face"] == 1
    answers = model.predict({"x": test["x"][has_face], "face": test["face"][has_face]}, clamp=True)
    found = 2 * np.array([[answer["row"], answer["column"]] for answer in answers])
    return accuracy, np.abs(found - corners[has_face]).max(1)


def faces(data, threads):
    patches, random = arrays(data / "faces/cbcl-train.npz"), np.random.default_rng(0)
    # Neighbours in the file are often alike, so the last fifth of each kind is held out, and not a random one.
    kinds = [patches["x"][patches["y"] == label] for label in (1, 0)]
    training = scenes(*(own[: len(own) * 4 // 5] for own in kinds), 6000, random)[0]
    model, seconds = trained("faces", training, threads, epochs=10)
    accuracy, misses = detection(model, *scenes(*(own[len(own) * 4 // 5 :] for own in kinds), 2000, random))
    result = f"accuracy {accuracy:.4f}; the place is within 2 pixels for {(misses <= 2).mean():.4f} of the faces"
    yield Finding("Training `faces` on 6,000 scenes", seconds, result)


def ocr_net(data, threads):
    model, seconds = trained("ocr_net", data / "ocr-letters/train.npz", threads)
    figures = model.evaluate(data / "ocr-letters/test.npz")
    result = f"accuracy {figures['accuracy']:.4f} of letters, {figures['exact_match']:.4f} of words"
    yield Finding("Training `ocr_net`", seconds, result)
