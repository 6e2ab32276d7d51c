"""Inference by listing every configuration, and gradients by central differences."""

import itertools

import numpy as np
from numpy.testing import assert_allclose


def configurations(variables):
    """`variables` maps each name to its shape and its labels."""
    choices = [
        [
            np.array(flat, object).reshape(shape).tolist()
            for flat in itertools.product(labels, repeat=int(np.prod(shape)))
        ]
        for shape, labels in variables.values()
    ]
    return [dict(zip(variables, values, strict=True)) for values in itertools.product(*choices)]


def softmin(energies, beta=1.0):
    energies = np.array(energies, float)
    least = energies.min(initial=np.inf)
    if least == np.inf or beta == np.inf:
        return least
    return least - np.log(np.exp(-beta * (energies - least)).sum()) / beta


def assert_inference(model, sample, variables, energy, tolerance=1e-9):
    """The model's answers on a sample are those of `energy`, a plain function of a configuration."""
    listed = configurations(variables)
    energies = np.array([energy(configuration) for configuration in listed], float)
    close = {"rtol": tolerance, "atol": tolerance}
    assert_allclose(model.energy([sample | configuration for configuration in listed]), energies, **close)
    assert_allclose(model.free_energy([sample], 0.7), [softmin(energies, 0.7)], **close)
    (best,) = model.predict([sample])
    assert_allclose([best.energy, energy(best)], energies.min(), **close)
    probabilities = np.exp(softmin(energies) - energies)
    (marginals,) = model.marginals([sample])
    for name, (shape, labels) in variables.items():
        values = np.array([configuration[name] for configuration in listed], object).reshape(len(listed), *shape)
        expected = np.stack([np.tensordot(probabilities, values == label, 1) for label in labels], -1)
        assert_allclose(marginals[name], expected, **close)


def assert_gradients(model, data, loss=None):
    _, gradients = model.loss_and_grad(data, loss)
    for name, gradient in gradients.items():
        start, expected = model.params[name].copy(), np.zeros_like(gradient)
        for place in np.ndindex(start.shape):
            step = np.zeros_like(start)
            step[place] = 1e-6
            for sign in (1, -1):
                model.params[name] = start + sign * step
                expected[place] += sign * model.loss_and_grad(data, loss)[0] / 2e-6
        model.params[name] = start
        assert_allclose(gradient, expected, rtol=1e-5, atol=1e-6, err_msg=name)


def assert_slope(model, value, gradients):
    """`gradients` are those of `value`, a function of the model's parameters, along a random line for each."""
    random = np.random.default_rng(1)
    for name, gradient in gradients.items():
        start, direction, ends = model.params[name].copy(), random.normal(size=gradient.shape), []
        for step in (1e-4, -1e-4):
            model.params[name] = start + step * direction
            ends.append(value())
        model.params[name] = start
        assert_allclose(np.sum(gradient * direction), (ends[0] - ends[1]) / 2e-4, rtol=1e-5, atol=1e-6, err_msg=name)


def randomise(model, seed=0):
    random = np.random.default_rng(seed)
    for name, value in model.params.items():
        model.params[name] = random.normal(size=value.shape)
    return {name: value.copy() for name, value in model.params.items()}
