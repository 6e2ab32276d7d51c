"""The bundled models that learn a distribution, or a curve, from made-up data whose truth is known."""

import numpy as np
import pytest

import ebmdsl
from tests.support.paths import MODELS


def compiled(name, **consts):
    return ebmdsl.compile(MODELS / f"{name}.ebm", consts=consts, threads=1)


def test_potts_finds_planted_contacts_and_not_what_they_imply():
    random, model = np.random.default_rng(0), compiled("potts", sites=10, letters=4)
    contacts, s = [(4, 0), (7, 4), (9, 7), (6, 2)], random.integers(4, size=(600, 10))
    for site, partner in contacts:  # each site mostly follows its partner, through a permutation of the letters
        s[:, site] = np.where(random.random(600) < 0.7, random.permutation(4)[s[:, partner]], s[:, site])
    model.fit({"s": s})
    strengths = np.linalg.norm(model.params["J"], axis=(2, 3))
    assert sorted(map(tuple, np.argwhere(strengths > strengths.max() / 2))) == sorted(contacts)


def test_density_2d_has_a_mode_at_each_cluster():
    random, model = np.random.default_rng(0), compiled("density_2d", hidden=16, noise=0.2)
    centres = np.array([[-1.5, 0], [1.5, 0], [0, 2]])
    model.fit({"y": centres.repeat(200, 0) + random.normal(0, 0.2, (600, 2))}, epochs=40, learning_rate=0.05)
    between = (centres + np.roll(centres, 1, 0)) / 2
    assert model.energy({"y": centres}).max() + 1 < model.energy({"y": between}).min()


@pytest.mark.filterwarnings("ignore:.*approximate")
def test_face_pose_finds_a_pattern_and_its_angle():
    random, model = np.random.default_rng(0), compiled("face_pose")
    row, column = np.mgrid[-1:1:19j, -1:1:19j]

    def pictures(count):
        """A face is an edge at the angle `pose`, and anything else is noise."""
        face, pose = np.arange(count) % 2, random.uniform(-0.8, 0.8, count)
        edges = np.tanh(3 * (np.multiply.outer(np.cos(pose), row) + np.multiply.outer(np.sin(pose), column)))
        x = 128 + 80 * edges * face[:, None, None] + random.normal(0, 20, edges.shape)
        return {"x": x, "face": face, "pose": np.where(face, pose, np.nan)}

    model.fit(pictures(128), epochs=10, batch_size=16, learning_rate=0.003)
    test = pictures(40)
    answers = model.predict({"x": test["x"]}, arrays=True)
    assert (answers["face"] == test["face"]).mean() > 0.9
    assert np.nanmean(np.abs(answers["pose"] - test["pose"])) < 0.15
