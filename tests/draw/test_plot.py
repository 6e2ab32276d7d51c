"""Plots: the numbers behind them, the files, and the command."""

import json
import re
import sys

import numpy as np
import pytest
from PIL import Image

import ebmdsl
from ebmdsl.draw import surface
from ebmdsl.draw.surface import EnergySlice
from tests.support.commands import run_ebmdsl, run_python

PLANE = """
input x : real[2]
output y : real
latent z : 2
factor fit: (y - x[0] - 2 * x[1]) ** 2
factor choice: 3 + z
"""
LINE = """
input x : real
output y : real in [-2, 2]
param w = normal(0.1)
factor fit: (w * x - y) ** 2
loss energy_loss()
"""
CLASSIFIER = """
domain Kind = auto
input x : real
output y : Kind
param w[Kind]
factor score: w[y] * x
loss nll()
"""
X = np.linspace(-1, 1, 12)
ON_PLANE = {"x": [[0, 1], [1, 2], [2, 6]], "y": [2, None, 12]}
ON_LINE = {"x": X, "y": 1.5 * X}
KINDS = {"x": X, "y": ["_$low^$"] * 5 + ["high", "_$low^$"] + ["high"] * 5}


def compiled(source):
    return ebmdsl.compile(source=source, threads=1)


def section(source, data, *arguments, **options):
    model = compiled(source)
    return EnergySlice(model, model.read(data), *arguments, **options)


@pytest.mark.parametrize(("sample", "held", "fate"), [(None, 3, "at the mean"), (1, 2, "as in sample 1")])
def test_other_inputs_are_held_and_latents_minimised(sample, held, fate):
    cut = section(PLANE, ON_PLANE, sample=sample, resolution=5)
    x, y = (axis.values for axis in cut.axes)
    assert x.tolist() == [0, 0.5, 1, 1.5, 2] and y[[0, -1]].tolist() == [1, 13]
    found, expected = cut.surface(), (y - x[:, None] - 2 * held) ** 2 + 3
    assert found.energies == pytest.approx(expected)
    assert found.minima == pytest.approx(np.column_stack([x, x + 2 * held]), abs=1e-2)
    assert found.rise == pytest.approx(np.ptp(expected, axis=1).mean())
    assert found.relative_to_minimum().energies == pytest.approx(expected - expected.min(1, keepdims=True))
    assert cut.points.tolist() == [[0, 2], [2, 12]]
    assert cut.caption == f"the rest of x {fate}; z minimised"


def test_axes_and_ranges_can_be_chosen_and_a_large_grid_goes_in_parts(monkeypatch):
    monkeypatch.setattr(surface, "_MAX_NUMBERS_AT_ONCE", 12)
    cut = section(PLANE, ON_PLANE, "y, x[1]", {"x[1]": (0, 2), "y": (-1, 1)}, resolution=3)
    assert [str(axis.element) for axis in cut.axes] == ["x[1]", "y"]
    assert cut.surface().energies == pytest.approx((np.array([-1, 0, 1]) - 1 - [[0], [2], [4]]) ** 2 + 3)


def test_other_outputs_are_minimised_whatever_their_labels_and_sizes():
    source = """
        size T
        input x[T] : real
        output y[T] : real
        factor seen for t in T: (y[t] - x[t]) ** 2
        factor moves for t in T: (y[t] - y[t-1]) ** 2
    """
    data = [{"x": [4, 0], "y": [9, 1]}, {"x": [5], "y": [5]}, {"x": [0, 2, 7], "y": [0, 3, 0]}]
    model = compiled(source)
    dataset = model.read(data)
    cut = EnergySlice(model, dataset, ["x[1]", "y[1]"], resolution=4)
    x, y = (axis.values for axis in cut.axes)
    assert cut.points.tolist() == [[0, 1], [2, 3]]
    assert cut.surface().energies == pytest.approx((y - x[:, None]) ** 2 + (y - 4) ** 2 / 2, abs=1e-4)
    assert model.energy(dataset) == pytest.approx(model.energy(data))  # the data is as it was


def test_a_model_with_no_input_gives_a_curve_or_a_map(tmp_path):
    curve = compiled("output y : real in [-1, 3]\nfactor f: (y - 1) ** 2").plot(tmp_path / "curve.png")
    assert curve["axes"] == {"y": [-1, 3]} and curve["energy"] == pytest.approx([0, 4])
    bowl = compiled("output y : real[2]\nfactor f: sqnorm(y - [5, -5])").plot(tmp_path / "map.png")
    assert bowl["axes"] == {"y[0]": [4, 6], "y[1]": [-6, -4]} and bowl["rise"] == pytest.approx(2)


def test_discrete_axes_and_forbidden_points(tmp_path):
    source = "domain D = {a, b}\ninput x : D\noutput y : 3\nfactor f: [10, 20][x] + y\nforbid g: x == b and y == 0"
    data = {"x": ["a", "b"], "y": [2, 1]}
    found = section(source, data).surface()
    assert found.energies.tolist() == [[10, 11, 12], [np.inf, 21, 22]]
    assert found.minima.tolist() == [[0, 0], [1, 1]] and found.rise == 1.5
    assert compiled(source).plot(tmp_path / "a.svg", data)["axes"] == {"x": ["a", "b"], "y": [0, 1, 2]}
    assert "forbidden" in (tmp_path / "a.svg").read_text()


def test_a_classifier_has_a_curve_for_each_label(tmp_path):
    model = compiled(CLASSIFIER)
    result = model.plot(tmp_path / "a.svg", KINDS, fit={"epochs": 3})
    assert result["axes"]["y"] == ["_$low^$", "high"] and result["points"] == 12 and result["epochs"] == 3
    cut = EnergySlice(model, model.read(KINDS), resolution=3)
    assert cut.surface().energies == pytest.approx(np.outer([-1, 0, 1], model.params["w"]))
    assert all(text in (tmp_path / "a.svg").read_text() for text in ("low^", "y = high"))


def test_inputs_with_no_answer_leave_the_surface_without_its_minimum(tmp_path):
    model = compiled("input x : real\noutput y : 2\nfactor f: x * y\nforbid g: x > 0 and y < 2")
    with pytest.warns(ebmdsl.EbmWarning, match="no predicted minimum"):
        assert model.plot(tmp_path / "a.png", {"x": X})["energy"] == [-1, 0]
    with pytest.raises(ebmdsl.ImpossibleError, match="every point of the plot is forbidden"):
        model.plot(tmp_path / "b.png", {"x": X}, ranges={"x": (1, 2)})


def test_a_collapsed_surface_looks_flat(tmp_path):
    def contrast(steepness, **view):
        model = compiled(f"input x : real\noutput y : real in [0, 1]\nfactor f: {steepness} * (y - x) ** 2")
        result = model.plot(tmp_path / "a.png", {"x": [0, 0.1]}, **view)
        assert result["rise"] == pytest.approx(0.9 * steepness, rel=0.01)
        with Image.open(tmp_path / "a.png") as picture:
            return np.ptp(np.asarray(picture.convert("L"))[70:300, 200:300].mean(1))

    assert contrast(0.01) < 5 and contrast(5) > 100 and contrast(0.01, scale=(0, 0.01)) > 100


def test_an_animation_trains_as_fit_does(tmp_path):
    options, records = {"optimizer": "adam", "epochs": 14, "seed": 3, "learning_rate": 0.1}, []
    filmed, plain = compiled(LINE), compiled(LINE)
    result = filmed.plot(tmp_path / "a.gif", ON_LINE, fit=options | {"callback": records.append}, resolution=9)
    plain.fit(ON_LINE, **options)
    assert filmed.params["w"] == plain.params["w"] and len(records) == 14
    assert [frame["epoch"] for frame in result["frames"]] == [0, 1, 2, 3, 4, 5, 6, 8, 10, 12, 14]
    with Image.open(tmp_path / "a.gif") as film:
        assert film.n_frames == 11
    assert len(compiled(LINE).plot(tmp_path / "b.gif", ON_LINE, fit={"epochs": 0})["frames"]) == 1


def test_learning_curves(tmp_path):
    model = compiled(CLASSIFIER)
    with pytest.raises(ebmdsl.UsageError, match="no history of training"):
        model.plot(tmp_path / "a.svg", curves=True)
    result = model.plot(tmp_path / "a.svg", KINDS, fit={"valid": KINDS, "patience": 1}, curves=True)
    assert result["curves"] == ["objective", "valid loss", "valid accuracy"]
    assert list(result["runs"].values()) == [len(model.history)]
    assert "the epoch kept" in (tmp_path / "a.svg").read_text()


@pytest.mark.parametrize(
    ("name", "view", "message"),
    [
        ("a.jpg", {}, "a plot's name ends in .png"),
        ("a.png", {"axes": "x, yy"}, "unknown input or output 'yy'; did you mean 'y'?"),
        ("a.png", {"axes": "x[2], y"}, "there is no x[2]: input 'x' has the shape [2]"),
        ("a.png", {"axes": "y[0]"}, "output 'y' is a single value"),
        ("a.png", {"axes": "x[-1], y"}, "an axis is a name"),
        ("a.png", {"axes": "x[0], x[1]"}, "one axis must be an output"),
        ("a.png", {"axes": "x[0], x[1], y"}, "one axis or two"),
        ("a.png", {"axes": "y, y"}, "both axes are y"),
        ("a.png", {"axes": "x, z"}, "latent 'z' cannot be an axis"),
        ("a.png", {"ranges": {"x[1]": (0, 1)}}, "x[1] has a range but is no axis"),
        ("a.png", {"ranges": {"y": (1, 1)}}, "the range of y must rise"),
        ("a.png", {"ranges": {"y": "01"}}, "the range of y is two numbers"),
        ("a.png", {"ranges": [0, 1]}, "ranges maps axes to their ends"),
        ("a.png", {"scale": (0, np.nan)}, "the range of the energy must rise"),
        ("a.png", {"sample": 3}, "there is no sample 3"),
        ("a.png", {"resolution": 1}, "the resolution"),
        ("a.png", {"resolution": 10**6}, "the resolution is at most"),
        ("a.png", {"every": 2}, "only an animation has frames"),
        ("a.png", {"fit": True}, "fit holds the options of training"),
        ("a.png", {"curves": True, "sample": 0}, "learning curves take no sample"),
        ("a.gif", {"curves": True}, "learning curves are a still picture"),
    ],
)
def test_bad_options(tmp_path, name, view, message):
    with pytest.raises(ebmdsl.UsageError, match=re.escape(message)):
        compiled(PLANE).plot(tmp_path / name, ON_PLANE, **view)
    assert not list(tmp_path.iterdir())


def test_faults_are_found_before_training(tmp_path, monkeypatch):
    model, target = compiled(LINE), tmp_path / "a.gif"
    with pytest.raises(ebmdsl.UsageError, match=re.escape("within its bounds, [-2, 2]")):
        model.plot(target, ON_LINE, ranges={"y": (0, 3)})
    with pytest.raises(ebmdsl.UsageError, match="needs data"):
        model.plot(target)
    with pytest.raises(ebmdsl.FileError, match="there is no folder"):
        model.plot(tmp_path / "absent/a.gif", ON_LINE)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ebmdsl.BackendError, match=re.escape("extra [plot] (pip install matplotlib)")):
        model.plot(target, ON_LINE)
    assert model.history == []


def test_matplotlib_is_imported_on_first_use_and_pyplot_never(tmp_path):
    program = """if True:
        import sys, ebmdsl.cli.main
        assert "matplotlib" not in sys.modules
        ebmdsl.compile(source="output y : 2\\nfactor f: y").plot("a.pdf")
        assert "matplotlib" in sys.modules and "matplotlib.pyplot" not in sys.modules
    """
    run_python("-c", program, cwd=tmp_path)
    assert (tmp_path / "a.pdf").read_bytes().startswith(b"%PDF")


def test_the_command(tmp_path):
    def run(line):
        return json.loads(run_ebmdsl(f"plot {line} --json", cwd=tmp_path).stdout)

    (tmp_path / "line.ebm").write_text(LINE)
    np.savez(tmp_path / "d.npz", **ON_LINE)
    training = "--optimizer adam --learning-rate 0.1 --epochs 4 --seed 5 --valid 0.25"
    film = run(f"line.ebm --data d.npz {training} --every 3 -o a.gif --save a.safetensors")
    assert [frame["epoch"] for frame in film["frames"]] == [0, 3, 4]
    twin = compiled(LINE)
    twin.fit(ON_LINE, 0.25, optimizer="adam", learning_rate=0.1, epochs=4, seed=5)
    assert ebmdsl.load(tmp_path / "a.safetensors").params["w"] == pytest.approx(twin.params["w"])
    twin.save(tmp_path / "b.safetensors")

    still = run("a.safetensors --data d.npz --range y=-1:1 --scale 0:9 -o a.png")
    assert still["axes"] == {"x": [-1, 1], "y": [-1, 1]} and still["scale"] == [0, 9] and "epochs" not in still
    assert run("a.safetensors b.safetensors -o b.png")["runs"] == {"a.safetensors": 4, "b.safetensors": 4}
    assert "objective, valid loss, valid mae" in run_ebmdsl("plot a.safetensors -o c.png", cwd=tmp_path).stdout
    for line, message in [("-o d.png", "needs --data"), ("--data d.npz --range y=1 -o d.png", "LOW:HIGH")]:
        assert message in run_ebmdsl(f"plot line.ebm {line}", cwd=tmp_path, status=2).stderr
