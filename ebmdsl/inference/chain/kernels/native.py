"""The C kernels for chains: the signatures of the entry points in chain.h and higher_order.h, and the calls."""

import functools
import math
from typing import Any

import numpy as np

from ebmdsl.backends.c_calls import DOUBLE, INT64, REAL, Build, Function, In, Library, Out, Packed, Struct
from ebmdsl.backends.c_source import row_width, specialised
from ebmdsl.backends.interface import LINE_BYTES, Array, Over, aligned_empty
from ebmdsl.inference.chain.kernels.interface import ChainKernels, ChainPass, Chains, Windows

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
    agreeing=In(bool, optional=True),
)
_MESSAGE_BYTES = Function("ebm_chain_message_bytes", chains=_CHAINS, beta=DOUBLE, bytes=Out(np.int64))
# The forward pass leaves the backward pass its messages, the method that it chose for each sample, and the best paths.
_FORWARD = Function(
    "ebm_chain_forward",
    chains=_CHAINS,
    beta=DOUBLE,
    messages=Out(np.uint8, optional=True, c_type="Saved"),
    methods=Out(np.int8),
    paths=Out(np.int32),
    values=Out(np.float64),
)
_BACKWARD = Function(
    "ebm_chain_backward",
    chains=_CHAINS,
    beta=DOUBLE,
    messages=In(np.uint8, optional=True, c_type="Saved"),
    methods=In(np.int8),
    paths=In(np.int32),
    weights=In(np.float64),
    unary_gradient=Out(REAL),
    link_gradients=Out(REAL, optional=True),
)
_WAS_STOPPED = Function("ebm_chain_was_stopped")
_PATHS = Function(
    "ebm_chain_paths",
    chains=_CHAINS,
    beta=DOUBLE,
    count=INT64,
    uniforms=In(np.float64, optional=True),
    paths=Out(np.int32),
    energies=Out(np.float64),
)
_HIGHER_ORDER_CHAINS = Struct(
    "HigherOrderChains", chains=_CHAINS, order=INT64, window_count=INT64, windows=In(REAL), window_at=In(np.int32)
)
_HIGHER_ORDER_FORWARD = Function(
    "ebm_higher_order_forward", chains=_HIGHER_ORDER_CHAINS, beta=DOUBLE, paths=Out(np.int32), values=Out(np.float64)
)
_HIGHER_ORDER_BACKWARD = Function(
    "ebm_higher_order_backward",
    chains=_HIGHER_ORDER_CHAINS,
    beta=DOUBLE,
    paths=In(np.int32),
    weights=In(np.float64),
    unary_gradient=Out(REAL),
    link_gradients=Out(REAL, optional=True),
    window_gradients=Out(REAL, optional=True),
)
_HIGHER_ORDER_WAS_STOPPED = Function("ebm_higher_order_was_stopped")
_HIGHER_ORDER_PATHS = Function(
    "ebm_higher_order_paths", is_void=False, **_PATHS.parameters | {"chains": _HIGHER_ORDER_CHAINS}
)
_TUPLE_VECTOR_BYTES = 32


@functools.cache
def chain_source(dtype: np.dtype[Any], width: int) -> str:
    """The C for chains whose rows of labels are padded to `width`, which `row_width` gives."""
    return f"#define EBM_WIDTH {width}\n" + specialised(dtype, "inference/chain/kernels/chain.h")


def tuple_row_width(labels: int, dtype: np.dtype[Any]) -> int:
    """The padded length of a row of labels in a higher-order chain. Its messages have many rows, so it pads less."""
    step = _TUPLE_VECTOR_BYTES // dtype.itemsize
    return -(-labels // step) * step if labels <= 8 * step else row_width(labels, dtype)


@functools.cache
def higher_order_source(dtype: np.dtype[Any], width: int) -> str:
    """The C for chains of order 2 or more whose rows of labels are padded to `width`, which `tuple_row_width` gives."""
    vector_bytes = math.gcd(width * dtype.itemsize, LINE_BYTES)
    head = f"#define EBM_WIDTH {width}\n#define EBM_MOST_VECTOR_BYTES {vector_bytes}\n"
    return head + specialised(dtype, "inference/chain/kernels/higher_order.h")


class NativeChainKernels(ChainKernels):
    """`ChainKernels` in C, built once for each padded number of labels."""

    def __init__(self, dtype: np.dtype[Any], build: Build) -> None:
        self._dtype, self._build = dtype, build
        self._libraries: dict[int, Library] = {}  # by the number of labels
        self._higher_order_libraries: dict[int, Library] = {}

    def forward(self, chains: Chains, over: Over, beta: float, differentiable: bool) -> ChainPass:
        if chains.windows:
            return self._higher_order_forward(chains, chains.windows, over, beta)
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

    def _higher_order_forward(self, chains: Chains, windows: Windows, over: Over, beta: float) -> ChainPass:
        library, packed = self._pack(chains, over)
        values, path = np.empty(len(chains.starts) - 1), np.zeros(len(chains.unary), np.int32)
        library.call(_HIGHER_ORDER_FORWARD, packed, beta, path, values)

        def backward(weights: Array, unary: Array, links: Array | None, tables: Array | None) -> None:
            assert unary.shape == chains.unary.shape and (links is None or links.shape == chains.links.shape)
            assert links is None if tables is None else links is not None and tables.shape == windows.tables.shape
            weights = np.where(values < np.inf, weights, 0.0)
            library.call(_HIGHER_ORDER_BACKWARD, packed, beta, path, weights, unary, links, tables)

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
        library.call(_HIGHER_ORDER_PATHS if chains.windows else _PATHS, packed, beta, count, uniforms, paths, energies)
        return paths, energies

    def addresses(self, labels: int) -> list[int]:
        """Those of the first order's kernels for this many labels, as assembly.h lists them. It builds them."""
        return list(map(self.library(labels).address, (_MESSAGE_BYTES, _FORWARD, _BACKWARD, _WAS_STOPPED)))

    def higher_order_addresses(self, labels: int) -> list[int]:
        """The same for the higher orders."""
        kernels = _HIGHER_ORDER_FORWARD, _HIGHER_ORDER_BACKWARD, _HIGHER_ORDER_WAS_STOPPED
        return list(map(self._higher_order_library(labels).address, kernels))

    def library(self, labels: int) -> Library:
        """The build of chain.h for this many labels."""
        if labels not in self._libraries:
            source = functools.partial(chain_source, self._dtype, row_width(labels, self._dtype))
            self._libraries[labels] = Library(source, self._dtype, self._build)
        return self._libraries[labels]

    def _higher_order_library(self, labels: int) -> Library:
        if labels not in self._higher_order_libraries:
            source = functools.partial(higher_order_source, self._dtype, tuple_row_width(labels, self._dtype))
            self._higher_order_libraries[labels] = Library(source, self._dtype, self._build)
        return self._higher_order_libraries[labels]

    def _pack(self, chains: Chains, over: Over) -> tuple[Library, Packed]:
        labels, windows = chains.unary.shape[1], chains.windows
        library = self._higher_order_library(labels) if windows else self.library(labels)
        packed = library.pack(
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
            agreeing=chains.agreeing,
        )
        if not windows:
            return library, packed
        return library, library.pack(
            _HIGHER_ORDER_CHAINS,
            chains=packed,
            order=chains.order,
            window_count=len(windows.tables),
            windows=windows.tables,
            window_at=windows.at,
        )
