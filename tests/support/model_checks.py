"""Holding a back end against enumeration and finite differences on random models, and generated loops against NumPy.

`python -m tests.support.model_checks KIND FIRST STOP [BACKEND ...]` checks those seeds of a kind of model (discrete,
nets or real), and prints each that fails. Set EBMDSL_GENERATE=always to check generated code.
"""

import contextlib
import importlib
import math
import sys
import traceback
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebmdsl
from ebmdsl.backends.arrays import to_host
from tests.support.both_forms import assert_forms_agree
from tests.support.enumeration import softmin
from tests.support.judges import Judge, RealJudge
from tests.support.random_models import RandomModel
from tests.support.random_nets import WIDTHS, RandomNetModel
from tests.support.random_reals import RandomRealModel

STEP = 1e-6


def _prepared(made, backend, dtype):
    """The model with its vocabularies, which come from the first sample alone."""
    model = ebmdsl.compile(source=made.source, backend=backend, dtype=dtype, threads=1)
    if made.features:
        judge = Judge(made, made.samples[0], {})
        allowed = judge.inputs | judge.as_data(judge.rows[0], ["output"]) | {"s": 0}
        model.fit([allowed], loss="0 * s", optimizer="sgd", epochs=0)
    return model


class Case:
    """A random model with random parameters, and what the judges expect of it."""

    generator, judge, least_error = RandomModel, Judge, 1e-8

    def __init__(self, seed):
        self.made = made = self.generator(seed)
        model = _prepared(made, "numpy", "float64")
        vocabularies = {name: model.vocabulary(name) for name in made.features}
        self.params = {name: 0.7 * made.normal(size=np.shape(model.params[name])) for name in made.params}
        for net in made.nets.values():
            self.params |= net.draw(made.normal)
        judges = [self.judge(made, sample, vocabularies) for sample in made.samples]
        listed = [(judge, judge.energies(self.params)) for judge in judges]
        self.impossible = [judge.inputs for judge, energies in listed if energies.min() == math.inf]
        self.listed = [(judge, energies) for judge, energies in listed if energies.min() < math.inf]
        for judge, energies in self.listed:
            judge.label(energies)
        self.directions = {}  # for each parameter, and for each net's parameters together
        for name, value in self.params.items():
            self.directions.setdefault(name.partition(".")[0], {})[name] = made.normal(size=np.shape(value))
        if self.listed:
            self.objective = self._objective(self.params)
            self.slopes = {name: self._slope(direction) for name, direction in self.directions.items()}
        self.long_samples = self._long_samples()
        self._checks_training = made.chance(0.4) and made.loss.startswith(("nll", "soft", "mee"))  # no ties matter

    def _objective(self, params):
        penalty = 0.1 * np.sum(np.square(params[self.made.penalised]))
        return np.mean([judge.loss(params) for judge, _ in self.listed]) + penalty

    def _slope(self, direction):
        """From both sides."""
        lower, upper = (
            self._objective(self.params | {name: self.params[name] + step * direction[name] for name in direction})
            for step in (-STEP, STEP)
        )
        return np.diff([lower, self.objective, upper]) / STEP

    def _long_samples(self):
        """Too long to enumerate. Their sizes lie on both sides of the widths of vectors, and every label is given."""
        made = self.made
        all_sizes = [{size: made.choose([0, *WIDTHS]) for size in "TN"} for _ in range(3)]
        if any(variable.type == "T" for variable in made.variables):  # or its tables would be padded with any numbers
            all_sizes = [sizes | {"T": all_sizes[0]["T"] % 16 + 1} for sizes in all_sizes]
        samples = [made.sample(sizes) | {"s": 0.0 if n else 1.45} for n, sizes in enumerate(all_sizes)]
        for sample, sizes in zip(samples, all_sizes, strict=True):
            for variable in (variable for variable in made.variables if variable.role == "output"):
                values, shape = made.values(variable.type, sizes), made.shape(variable, sizes)
                labels = made.random.choices(values, k=math.prod(shape))
                sample[variable.name] = np.array(labels, object).reshape(shape).tolist()
        return samples

    def _model(self, backend, dtype):
        model = _prepared(self.made, backend, dtype)
        for name, value in self.params.items():
            model.params[name] = value
        return model

    def check(self, backend, dtype):
        model, tolerance = self._model(backend, dtype), self.least_error if dtype == "float64" else 2e-4
        for inputs in self.impossible:
            with pytest.raises(ebmdsl.ImpossibleError):
                model.free_energy([inputs])
        if self.listed:
            self._check_queries(model, {"rtol": tolerance, "atol": tolerance})
            self._check_gradient(model, tolerance)
        if model.engine.is_fused:
            self.check_forms(backend, dtype, model)
            reference = self._model("numpy", dtype)
            if model.engine.program.structures[0] == "chain":  # which is quick at any length
                _assert_alike(self._on_long_samples, model, reference, tolerance)
            if self.listed and self._checks_training:
                _assert_alike(self._after_training, model, reference, tolerance)

    def check_forms(self, backend, dtype, model=None):
        """Compares generated loops with the NumPy program, table by table."""
        model = model or self._model(backend, dtype)
        assert_forms_agree(model, self.long_samples, 1e-9 if dtype == "float64" else 1e-3)

    def _check_gradient(self, model, tolerance):
        objective, gradients = model.loss_and_grad([judge.data for judge, _ in self.listed])
        assert_allclose(objective, self.objective, tolerance, tolerance, err_msg="the objective")
        for group, slopes in self.slopes.items():
            slope = sum(np.sum(gradients[name] * direction) for name, direction in self.directions[group].items())
            slack = (1e-6 + 10 * tolerance) * (1 + abs(slopes).max() + abs(objective) / 100)
            assert slopes.min() - slack <= slope <= slopes.max() + slack, f"{group}: {slope} against {slopes}"

    def _on_long_samples(self, model):
        samples = self.long_samples[1:]
        objective, gradients = model.loss_and_grad(samples, "nll()")
        energies = [answer.energy for answer in model.predict(samples, latents="min")]
        return {"objective": objective, "energies": energies, **gradients}

    def _after_training(self, model):
        """The gradient for an input, and the parameters after some small steps."""
        samples = [judge.data for judge, _ in self.listed]
        gradient = model.loss_and_grad(samples, inputs=["x"])[1]["x"]
        model.fit(samples * 2, optimizer="sgd", epochs=2, batch_size=2, learning_rate=0.01)
        return {"x": gradient, **model.params}

    def _check_summed_latents(self, model, data, close):
        beta = model.engine.latent_beta("sum")
        for (judge, energies), ranked in zip(self.listed, model.nbest(data, 3, latents="sum"), strict=True):
            by_outputs = {}
            for row, value in zip(judge.rows, energies, strict=True):
                by_outputs.setdefault(repr(judge.as_data(row, ["output"])), []).append(value)
            free = {outputs: softmin(values, beta) for outputs, values in by_outputs.items()}
            own = [free[repr(judge.as_data(judge.rows[judge.row_of(answer)], ["output"]))] for answer in ranked]
            expected = sorted(value for value in free.values() if value < math.inf)[:3]
            assert_allclose([[answer.energy for answer in ranked], own], [expected] * 2, **close, err_msg="summed")

    def _check_queries(self, model, close):
        data, model.latents = model.read([judge.data for judge, _ in self.listed]), "min"
        results = model.free_energy(data, 0.7), model.energy(data), model.predict(data), model.predict(data, clamp=True)
        results += model.marginals(data), model.nbest(data, 3), model.sample(data, 2)
        for (judge, energies), *own in zip(self.listed, *results, strict=True):
            free_energy, energy, best, clamped, marginals, ranked, drawn = own
            assert_allclose(free_energy, softmin(energies, 0.7), **close, err_msg="free_energy")
            assert_allclose([energy, clamped.energy], energies[judge.hamming == 0].min(), **close, err_msg="truth")
            assert_allclose(best.energy, energies.min(), **close, err_msg="predict")
            assert not judge.hamming[judge.row_of(clamped)]
            for answer in (best, clamped, *ranked, *drawn):
                assert answer.exact and answer.energy < math.inf
                assert_allclose(answer.energy, energies[judge.row_of(answer)], **close, err_msg="an answer's energy")
            by_outputs = {}
            for row, value in sorted(zip(judge.rows, energies, strict=True), key=lambda pair: pair[1]):
                by_outputs.setdefault(repr(judge.as_data(row, ["output"])), value)
            expected = [value for value in by_outputs.values() if value < math.inf][:3]
            assert_allclose([answer.energy for answer in ranked], expected, **close, err_msg="nbest")
            _check_marginals(judge, marginals, np.exp(softmin(energies) - energies), close)
        if any(variable.role == "latent" for variable in self.made.variables):
            self._check_summed_latents(model, data, close)


def _assert_alike(results, model, reference, tolerance):
    found, expected = results(model), results(reference)
    for name, wanted in expected.items():
        slack = 10 * tolerance * (1 + np.abs(wanted).max(initial=0))
        assert_allclose(to_host(found[name]), wanted, 0, slack, err_msg=name)


class NetCase(Case):
    generator = RandomNetModel


class RealCase(Case):
    generator, judge, least_error = RandomRealModel, RealJudge, 1e-6

    def _check_queries(self, model, close):
        data, model.latents = model.read([judge.data for judge, _ in self.listed]), "min"
        for (judge, _), free_energy, marginals in zip(
            self.listed, model.free_energy(data, 0.7), model.marginals(data), strict=True
        ):
            values = judge.at_points(self.params)
            assert_allclose(free_energy, softmin(judge.reduced(values, 0.7)[0], 0.7), **close, err_msg="free_energy")
            energies, means = judge.reduced(values, 1)
            probabilities = np.exp(softmin(energies) - energies)
            assert_allclose(np.reshape(marginals["r"], (-1, 2))[:, 0], probabilities @ means, **close, err_msg="means")
            _check_marginals(judge, marginals, probabilities, close)
        if self.made.is_quadratic:
            for (judge, energies), best, energy in zip(
                self.listed, model.predict(data), model.energy(data), strict=True
            ):
                assert_allclose([best.energy, energies[judge.row_of(best)]], energies.min(), **close, err_msg="predict")
                assert_allclose(energy, judge.soft_minimum(self.params)(judge.truth, math.inf), **close)


def _check_marginals(judge, marginals, probabilities, close):
    for n, (variable, place) in enumerate(judge.elements):
        expected = np.bincount([row[n] for row in judge.rows], probabilities)
        assert_allclose(np.asarray(marginals[variable.name])[place], expected, **close, err_msg="marginals")


KINDS = {"discrete": Case, "nets": NetCase, "real": RealCase}


def check_model(kind, seed, backends):
    """Odd seeds run in float32."""
    with warnings.catch_warnings(action="ignore", category=ebmdsl.EbmWarning):  # advice on a senseless model
        case = KINDS[kind](seed)
        for backend in backends:
            case.check(backend, "float32" if seed % 2 else "float64")


def main(kind, first, stop, *backends):
    failures = 0
    with (
        importlib.import_module("tests.support.emulator").installed()
        if "cuda" in backends
        else contextlib.nullcontext()
    ):
        for seed in range(int(first), int(stop)):
            try:
                check_model(kind, seed, backends or ("c", "numpy"))
            except Exception:
                failures += 1
                print(f"seed {seed}\n{KINDS[kind].generator(seed).source}{traceback.format_exc(-3)}", flush=True)
    sys.exit(f"{failures} models failed" if failures else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
