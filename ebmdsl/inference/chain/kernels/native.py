"""The C kernels for chains."""

import ctypes
import functools
import math
from typing import Any

import numpy as np

from ebmdsl.backends.c_calls import Build, call, checked, record, row_width, specialised
from ebmdsl.backends.interface import Array, Over, aligned_empty
from ebmdsl.inference.chain.kernels.interface import ChainPass, Chains

_OVER = {"all": 0, "truth": 1, "wrong": 2}


@functools.cache
def chain_source(dtype: np.dtype[Any], width: int) -> str:
    return f"#define EBM_WIDTH {width}\n" + specialised(dtype, "inference/chain/kernels/chain.h")


class NativeChainKernels:
    """`ChainKernels` in C, built once for each padded number of labels."""

    def __init__(self, dtype: np.dtype[Any], build: Build) -> None:
        self._dtype, self._build = dtype, build

    def forward(self, chains: Chains, over: Over, beta: float, differentiable: bool) -> ChainPass:
        library, described = self._open(chains, over)
        samples, positions = len(chains.starts) - 1, len(chains.unary)
        kept = None
        if differentiable and beta < math.inf and not (over == "truth" and (chains.given >= 0).all()):
            call(library.ebm_chain_room, described, ctypes.c_double(beta), ctypes.byref(room := ctypes.c_int64()))
            kept = aligned_empty((room.value,), np.uint8)
        methods, values = np.empty(samples, np.int8), np.empty(samples)
        path = np.zeros(positions, np.int32)
        state = (ctypes.c_double(beta), kept, methods, path)
        call(library.ebm_chain_forward, described, *state, values)

        def backward(weights: Array, unary: Array, links: Array | None) -> None:
            assert differentiable and unary.shape == chains.unary.shape and len(weights) == samples
            assert links is None or links.shape == chains.links.shape
            outputs = [checked(gradient, self._dtype) for gradient in (unary, links)]
            call(library.ebm_chain_backward, described, *state, checked(weights, np.float64), *outputs)

        return ChainPass(values, path, backward)

    def best(self, chains: Chains, over: Over, count: int) -> tuple[Array, Array]:
        return self._paths(chains, over, math.inf, count, None)

    def sample(self, chains: Chains, over: Over, beta: float, uniforms: Array) -> tuple[Array, Array]:
        return self._paths(chains, over, beta, len(uniforms), checked(uniforms, np.float64))

    def _paths(
        self, chains: Chains, over: Over, beta: float, count: int, uniforms: Array | None
    ) -> tuple[Array, Array]:
        library, described = self._open(chains, over)
        paths = np.zeros((count, len(chains.unary)), np.int32)
        energies = np.full((count, len(chains.starts) - 1), np.inf)
        arguments = (ctypes.c_double(beta), ctypes.c_int64(count), uniforms, paths, energies)
        call(library.ebm_chain_paths, described, *arguments)
        return paths, energies

    def _open(self, chains: Chains, over: Over) -> tuple[ctypes.CDLL, Array]:
        labels = chains.unary.shape[1]
        described = record(
            [len(chains.starts) - 1, labels, len(chains.links), _OVER[over]],
            checked(chains.starts, np.int64),
            checked(chains.unary, self._dtype),
            checked(chains.links, self._dtype),
            checked(chains.link_at, np.int32),
            checked(chains.given, np.int32),
        )
        return self._build(chain_source(self._dtype, row_width(labels, self._dtype))), described
