"""The estimator: its options, and the form of its results."""

import functools
import os
import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils import ClassifierTags, RegressorTags
from sklearn.utils.metaestimators import available_if

from ebmdsl import files
from ebmdsl.errors import EbmError, Source, UsageError, unknown_choice, warn
from ebmdsl.kernels.arrays import to_host
from ebmdsl.kernels.interface import Array
from ebmdsl.model import Model, read_source
from ebmdsl.runtime.answers import Answer
from ebmdsl.runtime.dataset import Dataset
from ebmdsl.runtime.inference.options import Inference
from ebmdsl.runtime.schema import Field, Label
from ebmdsl.semantics.checker import check_model
from ebmdsl.sklearn import samples, scores
from ebmdsl.syntax import tree
from ebmdsl.syntax.parser import parse_model

# Those that go to `Model.fit` as they are.
_TRAINING = (
    *("loss", "optimizer", "epochs", "seed", "patience", "start", "freeze"),
    *("learning_rate", "batch_size", "rate_schedule", "average", "tolerance"),
)
_NESTED = "consts__"


class NotFitted(UsageError, NotFittedError):  # type: ignore[misc]
    """Of both libraries' kinds."""


class UnknownOption(UsageError, ValueError):
    """Also a ValueError, as from any other estimator."""


class Estimator(BaseEstimator):  # type: ignore[misc]
    """Trains a model afresh at each `fit`. Any further keyword sets the `const` of that name.

    `model` is an `.ebm` file, the name of a bundled one, a model's text, or a `Model`, which lends its source, its
    constants and its options. The other arguments are those of `ebmdsl.compile`, `Model.fit` and `Model.predict`.
    """

    def __init__(
        self,
        model: Model | files.PathLike,
        consts: Mapping[str, Any] | None = None,
        *,
        loss: str | None = None,
        optimizer: str | None = None,
        epochs: int | None = None,
        seed: int = 0,
        valid: float | None = None,
        patience: int | None = None,
        start: Model | files.PathLike | None = None,
        freeze: str | Sequence[str] = (),
        learning_rate: float | None = None,
        batch_size: int | None = None,
        rate_schedule: str | None = None,
        average: bool | None = None,
        tolerance: float | None = None,
        latents: str = "min",
        backend: str | None = None,
        dtype: Any = None,
        threads: int | None = None,
        inference: str | Inference | None = None,
        **constants: Any,
    ) -> None:
        self.model, self.consts = model, consts
        self.loss, self.optimizer, self.epochs, self.seed = loss, optimizer, epochs, seed
        self.valid, self.patience, self.start, self.freeze = valid, patience, start, freeze
        self.learning_rate, self.batch_size, self.rate_schedule = learning_rate, batch_size, rate_schedule
        self.average, self.tolerance, self.latents = average, tolerance, latents
        self.backend, self.dtype, self.threads, self.inference = backend, dtype, threads, inference
        self._set_constants(constants)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        options: dict[str, Any] = super().get_params(deep=False)
        constants = self.consts if deep and isinstance(self.consts, Mapping) else {}
        return options | {_NESTED * (name in options) + name: value for name, value in constants.items()}

    def set_params(self, **params: Any) -> Self:
        """A constant goes by its own name, or by `consts__NAME`."""
        options = self._get_param_names()
        super().set_params(**{name: value for name, value in params.items() if name in options})
        self._set_constants({name.removeprefix(_NESTED): own for name, own in params.items() if name not in options})
        return self

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, *, X_val: Any = None, y_val: Any = None) -> Self:
        """`X_val` and `y_val` are validation data, in place of the share `valid`."""
        if X_val is None and y_val is not None:
            raise UsageError("y_val needs X_val")
        model = self._compile()
        dataset, history = model.read(samples.read(model, X, y), weights=sample_weight), []
        if len(model.params) or model._program.schema.is_open:  # the constants of any other can still be searched
            valid = self.valid if X_val is None else samples.read(model, X_val, y_val)
            history = model.fit(dataset, valid, **{name: getattr(self, name) for name in _TRAINING}, progress=False)
        for name in ("classes_", "n_features_in_"):
            if hasattr(self, name):
                delattr(self, name)
        self.model_, self.history_ = model, history
        if labels := self._labels():
            is_mixed = len({isinstance(label, str) for label in labels}) > 1
            # scikit-learn's metrics take the columns of `predict_proba` to be sorted.
            self.classes_ = np.array(labels, object) if is_mixed else np.array(sorted(labels))
        if len(getattr(X, "shape", ())) == 2:
            self.n_features_in_ = X.shape[1]
        return self

    def predict(self, X: Any) -> Any:
        """An array if the one output has a fixed shape, or else a list; for several outputs, a list of dicts."""
        answers, output = self._answers(samples.read(self._fitted(), X)), self._output()
        if output is None:
            names = [field.name for field in self.model_._program.schema.with_role("output")]
            return [{name: answer[name] for name in names} for answer in answers]
        values = [answer[output.name] for answer in answers]
        if output.outer:
            return values
        dtype = self.classes_.dtype if hasattr(self, "classes_") else float if output.kind == "real" else int
        return np.array(values, dtype).reshape(len(values), *output.inner)

    @available_if(lambda self: self._kind() == "classifier")  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> Array:
        """[sample, class], in the order of `classes_`."""
        rows, places = self._marginals(X), {label: place for place, label in enumerate(self._labels())}
        table = np.array(rows, float).reshape(len(rows), len(places))[
            :, [places[own] for own in self.classes_.tolist()]
        ]
        return np.asarray(table / table.sum(1, keepdims=True))

    def predict_marginals(self, X: Any) -> list[Any]:
        """For each element of each sample's output, a dict from its labels to their probabilities."""
        rows, labels = self._marginals(X), self._labels()

        def named(own: Any) -> Any:
            if own.ndim > 1:
                return list(map(named, own))
            return dict(zip(labels or range(len(own)), own.tolist(), strict=True))

        return list(map(named, rows))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The accuracy over the labelled elements of discrete outputs; R² if all outputs are real."""
        model = self._fitted()
        dataset = model.read(samples.read(model, X, y), weights=sample_weight)
        return scores.score(model, dataset, self._answers(dataset))

    def __sklearn_tags__(self) -> Any:
        tags, kind = super().__sklearn_tags__(), self._kind()
        tags.estimator_type, tags.target_tags.required, tags.input_tags.sparse = kind, kind is not None, True
        tags.classifier_tags = ClassifierTags() if kind == "classifier" else None
        tags.regressor_tags = RegressorTags() if kind == "regressor" else None
        return tags

    def _set_constants(self, values: Mapping[str, Any]) -> None:
        if not values:
            return
        statements, faults = parse_model(self._source())
        known = [node.name.text for node in statements if isinstance(node, tree.Const)]
        for name in values:
            if name not in known and not faults:  # `fit` reports those
                raise UnknownOption(unknown_choice("constant or option", name, [*known, *self._get_param_names()]))
        self.consts = self._own_constants() | dict(values)  # a new dict, since the old one is the caller's

    def _own_constants(self) -> dict[str, Any]:
        if not isinstance(self.consts, Mapping | None):
            raise UsageError(f"consts maps the names of constants to their values; it cannot be {self.consts!r:.40}")
        return dict(self.consts or {})

    def _constants(self) -> dict[str, Any]:
        return {**(self.model._constants if isinstance(self.model, Model) else {}), **self._own_constants()}

    def _source(self) -> Source:
        model = self.model
        if isinstance(model, Model):
            return model._compiled.origin
        if not isinstance(model, str | os.PathLike):
            raise UsageError(
                f"the model is an .ebm file, a bundled model's name, its text or a Model; not {model!r:.40}"
            )
        if isinstance(model, str) and "\n" in model:
            return Source("<source>", files.plain_newlines(model).removeprefix("\ufeff"))
        if isinstance(model, str) and model.isidentifier() and not Path(model).is_file():
            bundled = {path.stem: path for path in sorted(files.bundled("models").glob("*.ebm"))}
            if model not in bundled:
                raise UsageError(unknown_choice("bundled model", model, bundled))
            model = bundled[model]
        return read_source(model)

    def _compile(self) -> Model:
        options: dict[str, Any] = {"backend": "auto", "dtype": "float32", "threads": None, "inference": "auto"}
        if isinstance(self.model, Model):
            options |= {**self.model._options, "dtype": self.model._dtype, "inference": self.model.inference}
        options |= {name: own for name in options if (own := getattr(self, name)) is not None}
        model = Model(self._source(), self._constants(), **options)
        for warning in model._compiled.warnings:
            warn(warning)
        return model

    def _fitted(self) -> Model:
        if not hasattr(self, "model_"):
            raise NotFitted("this Estimator is not fitted yet; call fit first")
        return self.model_

    def _output(self) -> Field | None:
        """The model's output, if it has just one. scikit-learn asks before `fit`, which is where faults are shown."""
        try:
            if hasattr(self, "model_"):
                outputs = self.model_._program.schema.with_role("output")
            else:
                outputs = _outputs_of(self._source(), pickle.dumps(self._constants()))
        except (EbmError, pickle.PicklingError):
            return None
        return outputs[0] if len(outputs) == 1 else None

    def _kind(self) -> str | None:
        output = self._output()
        if output is not None and output.kind == "real":
            return None if output.outer else "regressor"
        has_classes = output is not None and (output.kind == "label" or isinstance(output.values, int))
        return "classifier" if output is not None and has_classes and not output.shape else None

    def _labels(self) -> list[Label]:
        """Those of the one output, if all samples have the same."""
        output = self._output()
        if output is not None and output.kind == "label":
            return list(self.model_._vocabulary.labels(output.values))
        return list(range(output.values)) if output is not None and isinstance(output.values, int) else []

    def _answers(self, dataset: Dataset) -> list[Answer]:
        answers = self.model_.predict(dataset, latents=self.latents)
        if count := sum(not answer.exact for answer in answers):  # an array of labels cannot say so itself
            warn(f"{count} of {len(answers)} predictions are approximate; model_.predict says which")
        return answers

    def _marginals(self, x: Any) -> list[Array]:
        model, output = self._fitted(), self._output()
        if output is None or output.kind == "real" or output.is_sequence:
            raise UsageError("this needs a model with one discrete output, which is no sequence; see model_.marginals")
        return [to_host(own[output.name]) for own in model.marginals(samples.read(model, x))]


@functools.lru_cache(maxsize=16)
def _outputs_of(source: Source, constants: bytes) -> list[Field]:
    """The constants are pickled, since arrays cannot be a cache's key."""
    return check_model(source, pickle.loads(constants)).schema.with_role("output")
