"""What a compiled model holds, how it prepares data, and its loss."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ebmdsl.backends.build import array_sources, choose_kernels
from ebmdsl.backends.interface import Array, Kernels
from ebmdsl.data.batch import Batch
from ebmdsl.data.dataset import Dataset, Origin
from ebmdsl.data.encoding import encode, names_on
from ebmdsl.data.missing import stated_marks
from ebmdsl.data.packing import Packer, declarations
from ebmdsl.data.text import TextPool
from ebmdsl.data.vocabulary import Vocabulary
from ebmdsl.errors import DataError, UsageError, fault, unknown_choice, warn
from ebmdsl.inference.options import Inference
from ebmdsl.inference.outcome import Exactness
from ebmdsl.program.program import Loss, Program
from ebmdsl.program.schema import Label
from ebmdsl.runtime.arguments import real_type, thread_count
from ebmdsl.runtime.block import split_into_blocks
from ebmdsl.runtime.device_memory import methods_report_full_memory
from ebmdsl.runtime.parameters import Parameters
from ebmdsl.runtime.prepared import Prepared
from ebmdsl.runtime.trained_file import TrainedFile

if TYPE_CHECKING:
    from ebmdsl.runtime.objective import Objective


@methods_report_full_memory
class ModelState:
    def __init__(
        self,
        program: Program,
        constants: Mapping[str, Array],
        backend: str,
        dtype: Any,
        threads: int | None,
        inference: Any,
    ) -> None:
        self._program, self._constants, dtype = program, constants, real_type(dtype)
        self._options, self._inference = {"backend": backend, "threads": threads}, Inference.of(inference)
        if program.lattice and self._inference.method not in ("auto", "exact"):
            raise UsageError(f"'{self._inference.method}' does not serve a lattice; its one approximation is a beam")
        if self._inference.beam and (not program.lattice or self._inference.method == "exact"):
            raise UsageError("a beam is an approximation for lattices" + ", so it is not exact" * bool(program.lattice))
        self._approximate_losses: set[tuple[str, bool]] = set()  # what has been said of each
        self._random_calls = 0
        self._threads = thread_count(threads)
        self._vocabulary = Vocabulary(program.schema, is_learned=not program.schema.is_open)
        self._params = Parameters(self._vocabulary, dtype)
        self._use(choose_kernels(backend, self._dtype))

    def _use(self, kernels: Kernels) -> None:
        self._chosen_kernels, self._params.place = kernels, kernels.place
        self._threads = self._threads if kernels.host is kernels else 1  # a device takes one block at a time

    @property
    def _dtype(self) -> np.dtype[Any]:
        return self._params.dtype

    @property
    def _kernels(self) -> Kernels:
        return self._chosen_kernels.in_float64 if self._dtype == np.float64 else self._chosen_kernels

    def _on_host(self) -> Self:
        """For planning and for experiments on a few small samples, which need no device."""
        if self._kernels.host is self._kernels:
            return self
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _params=self._params.with_vocabulary(self._vocabulary))
        twin._use(self._kernels.host)
        return twin

    @property
    def name(self) -> str:
        return self._program.name

    @property
    def backend(self) -> str:
        """The back end in use: "c", "cuda" or "numpy"."""
        return self._kernels.name

    @property
    def inference(self) -> Inference:
        return self._inference

    @property
    def params(self) -> Parameters:
        """Arrays by name; assign to set one."""
        return self._params

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}, {self.backend}, {self._dtype}>"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_chosen_kernels"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._use(choose_kernels(str(self._options["backend"]), self._dtype))

    def vocabulary(self, name: str) -> list[Label]:
        """A domain's values, or the names of some features, in the order of the axes that they index."""
        schema = self._program.schema
        known = [d.name for d in schema.domains] + [f.name for f in schema.fields if f.kind == "features"]
        if name not in known:
            raise UsageError(unknown_choice("domain or set of features", name, known))
        return list(names_on(self._program, self._vocabulary, name))

    def read(
        self, data: Any, *, bind: Mapping[str, str] | None = None, weights: Any = None, missing: Any = None
    ) -> Dataset:
        """Check and pack a list of dicts, or a dict of arrays. `weights` are numbers, or their name in the data.

        `missing` is a value that stands for a missing label, such as -100, or a list of such values.
        """
        if not isinstance(data, Dataset):
            data = self._packer(bind, weights, missing).pack(data)
        elif missing is not None:
            raise UsageError("this data is read already; give missing when you first read it")
        elif data.packed_for != declarations(self._program.schema):
            raise DataError("this data was read by a model with other inputs or outputs; read it with this one")
        if isinstance(weights, str) and data.weights is None and len(data):
            raise DataError(
                f"{data.origin.prefix}there is no '{weights}' for the weights; give a list, or --weights @FILE"
            )
        return data if isinstance(weights, str | None) else data.weighted(weights)  # type: ignore[no-any-return]

    def _packer(self, bind: Mapping[str, str] | None, weights: Any, missing: Any = None) -> Packer:
        weights_name, learned = weights if isinstance(weights, str) else None, self._vocabulary.learned_labels
        return Packer(
            self._program.schema, self._dtype, Origin(), bind or {}, weights_name, stated_marks(missing), learned
        )

    def loss_and_grad(
        self, data: Any, loss: str | None = None, *, inputs: Sequence[str] = ()
    ) -> tuple[float, dict[str, Array]]:
        """The mean loss plus the regularizer, and its gradient for each parameter.

        The real `inputs` that are named get a gradient too, with the samples' rows joined end to end.
        """
        inputs = (inputs,) if isinstance(inputs, str) else tuple(inputs)
        objective = self._objective(self._loss(loss, inputs))
        objective.loss.require_gradient()
        dataset = self.read(data)
        if not len(dataset):
            raise DataError(f"{dataset.origin.prefix}there are no samples, so there is no mean loss")
        blocks, point = self._prepare(dataset, uses_labels=True).blocks, self._params.point(self._kernels)
        if objective.loss.is_random:  # or each minibatch of a user's own loop would get the same draws
            self._random_calls += 1
            for block in blocks:
                block.random_state.reseed(self._random_calls)
        result = objective.evaluate(blocks, point)
        gradients = {name: point.patterns[name].dense(part) for name, part in point.split(result.gradient).items()}
        for name in inputs:
            field, rows = self._program.schema.field(name), result.input_gradient(blocks, name)
            gradients[name] = rows.reshape(len(rows), *field.inner)
        return result.value, {name: dataset.as_given(own, self._kernels) for name, own in gradients.items()}

    def _loss(self, text: str | None, inputs: tuple[str, ...] = ()) -> Loss:
        declared = self._program.loss
        if inputs or (text is not None and (declared is None or text != declared.text)):
            raise UsageError("a compiled package holds only its declared loss; any other needs ebmdsl.compile")
        if declared is None:
            raise fault(f"the model {self.name} declares no loss", None, "add a line such as 'loss nll()', or pass one")
        return declared

    def _objective(self, loss: Loss, vocabulary: Vocabulary | None = None) -> Objective:
        from ebmdsl.runtime.objective import Objective

        def say_once(exactness: Exactness) -> None:
            if (loss.text, False) not in self._approximate_losses:
                self._approximate_losses.add((loss.text, False))
                warn(f"the loss {loss.text} is {exactness}")
            if exactness.beaten and (loss.text, True) not in self._approximate_losses:
                self._approximate_losses.add((loss.text, True))
                warn(
                    f"in the loss {loss.text}, the given labels alone beat the approximation over all answers, so "
                    "they took its place. Where that is common training learns little; try another inference or loss"
                )

        stage, nothing = self._program.regularizer, Dataset((), {}, {}, np.arange(0), Origin())
        with np.errstate(all="ignore"):
            batch = self._batch(nothing, vocabulary or self._vocabulary)
            return Objective(loss, stage(batch)[1] if stage else None, self._threads, say_once)

    def _batch(self, dataset: Dataset, vocabulary: Vocabulary) -> Batch:
        return Batch(dataset, vocabulary, self._constants, self._dtype, self._kernels, self._inference, TextPool())

    def _prepare(self, dataset: Dataset, uses_labels: bool, learning: Vocabulary | None = None) -> Prepared:
        """`learning` is a vocabulary for the data to fill, in place of the model's own."""
        vocabulary = learning or self._vocabulary
        if learning is None:
            vocabulary.require_learned()
        prepared: Prepared | None = dataset.prepared
        if (
            prepared is None
            or prepared.batch.vocabulary is not vocabulary
            or prepared.batch.kernels is not self._kernels
        ):
            batch = encode(self._program, self._batch(dataset, vocabulary))
            blocks = split_into_blocks(self._program, batch, self._threads)
            prepared = dataset.prepared = Prepared(dataset.columns, batch, blocks)
        if uses_labels and prepared.unknown_labels:
            consequence = "such a label counts as wrong, and as missing in the loss"
            prepared.warn_once(f"{prepared.unknown_labels}; {consequence}", "unknown")
        return prepared

    def _kernel_sources(self) -> dict[str, str]:
        """The C or CUDA that this model runs on, as far as its number of labels is known."""
        schema, vocabulary = self._program.schema, self._vocabulary
        counts = [1]
        for field in schema.discrete:
            if field.kind == "label" and (vocabulary.is_learned or schema.domain(field.values).values):
                counts.append(len(vocabulary.labels(field.values)))
            elif isinstance(field.values, int):
                counts.append(field.values)
        dtype, labels = self._dtype, max(counts)
        is_chain = self._program.energy.on_chain and self._inference.tries_exact
        if self._program.lattice:
            from ebmdsl.inference.lattice.kernels import kernel_sources
        elif is_chain:
            from ebmdsl.inference.chain.kernels import kernel_sources
        else:
            from ebmdsl.inference.graph.kernels import kernel_sources
        return array_sources(self.backend, dtype, schema.has_nets) | kernel_sources(self.backend, dtype, labels)

    def _restore(self, stored: TrainedFile) -> None:
        self._vocabulary, self._params = stored.restore(self._program, self._dtype)
        self._use(self._chosen_kernels)
