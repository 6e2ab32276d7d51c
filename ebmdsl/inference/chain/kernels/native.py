"""The C kernels for chains: the signatures of the entry points in chain.h, and the calls to them."""

import functools
import math
from typing import Any

import numpy as np

from ebmdsl.backends.c_calls import DOUBLE, INT64, REAL, Build, Function, In, Library, Out, Packed, Struct
from ebmdsl.backends.c_source import row_width, specialised
from ebmdsl.backends.interface import Array, Over, aligned_empty
from ebmdsl.inference.chain.kernels.interface import ChainKernels, ChainPass, Chains

_OVER = {"all": 0, "truth": 1, "wrong": 2}  # the set of paths that count, numbered as in tables.h
_CHAINS = Struct(
    "Chains",
    samples=INT64,
    labels=INT64,
    link_count=INT64,
    over=INT64,
    starts=In(np.int64),
    unary=In(REAL),
    links=In(REAL),
    link_at=In(np.int32),
    given=In(np.int32),
)
_MESSAGE_BYTES = Function("ebm_chain_message_bytes", chains=_CHAINS, beta=DOUBLE, bytes=Out(np.int64))
# The forward pass leaves the backward pass its messages, the method that it chose for each sample, and the best paths.
_FORWARD = Function(
    "ebm_chain_forward",
    chains=_CHAINS,
    beta=DOUBLE,
    messages=Out(np.uint8, optional=True, c_type="Message"),
    methods=Out(np.int8),
    paths=Out(np.int32),
    values=Out(np.float64),
)
_BACKWARD = Function(
    "ebm_chain_backward",
    chains=_CHAINS,
    beta=DOUBLE,
    messages=In(np.uint8, optional=True, c_type="Message"),
    methods=In(np.int8),
    paths=In(np.int32),
    weights=In(np.float64),
    unary_gradient=Out(REAL),
    link_gradients=Out(REAL, optional=True),
)
_PATHS = Function(
    "ebm_chain_paths",
    chains=_CHAINS,
    beta=DOUBLE,
    count=INT64,
    uniforms=In(np.float64, optional=True),
    paths=Out(np.int32),
    energies=Out(np.float64),
)


@functools.cache
def chain_source(dtype: np.dtype[Any], width: int) -> str:
    """The C for chains whose rows of labels are padded to `width`, which `row_width` gives."""
    return f"#define EBM_WIDTH {width}\n" + specialised(dtype, "inference/chain/kernels/chain.h")


class NativeChainKernels(ChainKernels):
    """`ChainKernels` in C, built once for each padded number of labels."""

    def __init__(self, dtype: np.dtype[Any], build: Build) -> None:
        self._dtype, self._build = dtype, build
        self._libraries: dict[int, Library] = {}  # by the number of labels

    def forward(self, chains: Chains, over: Over, beta: float, differentiable: bool) -> ChainPass:
        library, packed = self._pack(chains, over)
        samples, positions = len(chains.starts) - 1, len(chains.unary)
        messages = None
        # A minimum, or a sum with every label fixed, has a single path, whose gradient needs no messages.
        if differentiable and beta < math.inf and not (over == "truth" and (chains.given >= 0).all()):
            library.call(_MESSAGE_BYTES, packed, beta, size := np.zeros(1, np.int64))
            messages = aligned_empty((size.item(),), np.uint8)
        methods, values = np.empty(samples, np.int8), np.empty(samples)
        path = np.zeros(positions, np.int32)
        library.call(_FORWARD, packed, beta, messages, methods, path, values)

        def backward(weights: Array, unary: Array, links: Array | None) -> None:
            assert differentiable and unary.shape == chains.unary.shape and len(weights) == samples
            assert links is None or links.shape == chains.links.shape
            library.call(_BACKWARD, packed, beta, messages, methods, path, weights, unary, links)

        return ChainPass(values, path, backward)

    def best(self, chains: Chains, over: Over, count: int) -> tuple[Array, Array]:
        return self._paths(chains, over, math.inf, count, None)

    def sample(self, chains: Chains, over: Over, beta: float, uniforms: Array) -> tuple[Array, Array]:
        return self._paths(chains, over, beta, len(uniforms), uniforms)

    def _paths(
        self, chains: Chains, over: Over, beta: float, count: int, uniforms: Array | None
    ) -> tuple[Array, Array]:
        library, packed = self._pack(chains, over)
        paths = np.zeros((count, len(chains.unary)), np.int32)
        energies = np.full((count, len(chains.starts) - 1), np.inf)
        library.call(_PATHS, packed, beta, count, uniforms, paths, energies)
        return paths, energies

    def _pack(self, chains: Chains, over: Over) -> tuple[Library, Packed]:
        labels = chains.unary.shape[1]
        if labels not in self._libraries:
            source = functools.partial(chain_source, self._dtype, row_width(labels, self._dtype))
            self._libraries[labels] = Library(source, self._dtype, self._build)
        library = self._libraries[labels]
        return library, library.pack(
            _CHAINS,
            samples=len(chains.starts) - 1,
            labels=labels,
            link_count=len(chains.links),
            over=_OVER[over],
            starts=chains.starts,
            unary=chains.unary,
            links=chains.links,
            link_at=chains.link_at,
            given=chains.given,
        )
