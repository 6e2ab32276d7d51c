"""Chains on the device: which pass serves a query, and what is left to the CPU.

`over` is the set of paths that count: "all", "truth" (those that agree with the `given` labels) or "wrong" (the rest).
`links` are the transition tables, and `beta` is the inverse temperature, inf for a minimum.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.cuda.device import the_device
from ebmdsl.backends.cuda.runs import once_for_each
from ebmdsl.backends.interface import Array, Over
from ebmdsl.inference.chain.cuda import chain_passes as passes
from ebmdsl.inference.chain.kernels.interface import ChainKernels, ChainPass, Chains

MOST_LABELS = passes.MOST_THREADS  # for the recursion; fully labelled or unlinked chains may have any number


class CudaChainKernels(ChainKernels):
    """`ChainKernels` on the device. `host` takes the n-best search, and chains with too many labels."""

    def __init__(self, dtype: np.dtype[Any], host: ChainKernels) -> None:
        self.dtype, self.host = dtype, host

    def forward(self, chains: Chains, over: Over, beta: float, differentiable: bool) -> ChainPass:
        run: passes.DevicePass
        if over == "truth" and _is_complete(chains.given):
            run = passes.LabelledPass(chains, self.dtype)
        elif over != "wrong" and not passes.count_links(chains.link_at):
            run = passes.IndependentPass(chains, over, beta, self.dtype)
        elif chains.unary.shape[1] > MOST_LABELS:
            return self._forward_on_host(chains, over, beta, differentiable)
        elif beta < math.inf:
            run = passes.SoftPass(chains, over, beta, self.dtype, differentiable)
        else:
            run = passes.TracedPass(chains, over, beta, self.dtype)
        values = to_host(run.values)
        is_possible = values < np.inf

        def backward(weights: Array, unary: Array, links: Array | None) -> None:
            run.backward(np.where(is_possible, weights, 0), unary, links)

        if beta < math.inf:
            return ChainPass(values, np.zeros(len(chains.given), np.int32), backward)
        path = chains.given.copy() if isinstance(run, passes.LabelledPass) else to_host(run.path)
        return ChainPass(values, path, backward)

    def best(self, chains: Chains, over: Over, count: int) -> tuple[Array, Array]:
        """Each further path depends on those before it, which suits the CPU."""
        if count > 1:
            return self.host.best(_on_host(chains), over, count)
        best = self.forward(chains, over, math.inf, False)
        return best.path[None], best.values[None]

    def sample(self, chains: Chains, over: Over, beta: float, uniforms: Array) -> tuple[Array, Array]:
        if chains.unary.shape[1] > MOST_LABELS:
            return self.host.sample(_on_host(chains), over, beta, uniforms)
        run = passes.TracedPass(chains, over, beta, self.dtype, uniforms)
        energies = to_host(run.values).reshape(len(uniforms), len(chains.starts) - 1)
        return to_host(run.path).reshape(uniforms.shape), energies

    def _forward_on_host(self, chains: Chains, over: Over, beta: float, differentiable: bool) -> ChainPass:
        copied = _on_host(chains)
        result = self.host.forward(copied, over, beta, differentiable)

        def backward(weights: Array, unary: Array, links: Array | None) -> None:
            host_unary, host_links = np.zeros_like(copied.unary), np.zeros_like(copied.links)
            result.backward(weights, host_unary, None if links is None else host_links)
            unary += the_device().put(host_unary, self.dtype)
            if links is not None:
                links += the_device().put(host_links, self.dtype)

        return ChainPass(result.values, result.path, backward)


@once_for_each
def _is_complete(given: Array) -> bool:
    return bool((given >= 0).all())


def _on_host(chains: Chains) -> Chains:
    return dataclasses.replace(chains, unary=to_host(chains.unary), links=to_host(chains.links))
