"""`Estimator`, a model as a scikit-learn classifier, regressor or structured predictor."""

import functools
import itertools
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
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array
from ebmdsl.compiler.semantics.checker import check_model
from ebmdsl.compiler.syntax import tree
from ebmdsl.compiler.syntax.parser import parse_model
from ebmdsl.data.columns import LabelIndex
from ebmdsl.data.dataset import Dataset
from ebmdsl.errors import DataError, EbmError, ModelError, Source, UsageError, unknown_choice, warn
from ebmdsl.inference.answers import Answer
from ebmdsl.model import Model, read_source
from ebmdsl.program.options import Inference
from ebmdsl.program.schema import Field, Label, Schema
from ebmdsl.sklearn import classes, samples, scores, tables
from ebmdsl.sklearn.sizing import size_constants

# The options that go to `Model.fit` as they are.
_TRAINING = (
    *("loss", "optimizer", "epochs", "seed", "patience", "start", "starts", "freeze"),
    *("learning_rate", "batch_size", "rate_schedule", "average", "tolerance"),
)
_NESTED = "consts__"  # the prefix of a constant's name in `get_params` and `set_params`
# The attributes that `fit` sets.
_LEARNED = ("model_", "history_", "classes_", "n_features_in_", "feature_names_in_", "class_labels_")


class NotFitted(UsageError, NotFittedError):  # type: ignore[misc]
    """A query before `fit`. It is both ebmdsl's UsageError and scikit-learn's NotFittedError."""


class UnknownOption(UsageError, ValueError):
    """An option or constant that does not exist. It is also a ValueError, as from any other estimator."""


class Predictions(list[Any]):
    """A list of outputs that `np.concatenate` joins though their lengths differ, as `cross_val_predict` needs."""

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        try:
            return np.empty(0).__array_function__(function, (np.ndarray,), arguments, options)
        except ValueError:
            if function is not np.concatenate or not all(isinstance(part, Predictions) for part in arguments[0]):
                raise
            return np.fromiter(itertools.chain(*arguments[0]), object)


class Estimator(BaseEstimator):  # type: ignore[misc]
    """Trains a model afresh at each `fit`. Any further keyword sets the `const` of that name.

    `model` is an `.ebm` file, the name of a bundled one, a model's text, or a `Model`, which lends its source, its
    constants and its options. The other arguments are those of `ebmdsl.compile`, `Model.fit` and `Model.predict`.
    A constant that gives the number of columns or of classes follows the training data, unless it is set.
    """

    class_labels_: Mapping[Any, Any] = {}  # the model's label for each class; empty where y held the labels themselves
    starts: int | None = None  # an older pickle lacks it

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
        starts: int | None = None,
        freeze: str | Sequence[str] = (),
        learning_rate: float | None = None,
        batch_size: int | None = None,
        rate_schedule: str | None = None,
        average: bool | None = None,
        tolerance: float | None = None,
        latents: str | None = None,
        backend: str | None = None,
        dtype: Any = None,
        threads: int | None = None,
        inference: str | Inference | None = None,
        **constants: Any,
    ) -> None:
        self.model, self.consts = model, consts
        self.loss, self.optimizer, self.epochs, self.seed = loss, optimizer, epochs, seed
        self.valid, self.patience, self.start, self.starts, self.freeze = valid, patience, start, starts, freeze
        self.learning_rate, self.batch_size, self.rate_schedule = learning_rate, batch_size, rate_schedule
        self.average, self.tolerance, self.latents = average, tolerance, latents
        self.backend, self.dtype, self.threads, self.inference = backend, dtype, threads, inference
        self._set_constants(constants)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The options by name. With `deep` the constants follow, as `consts__NAME` where an option has that name."""
        options: dict[str, Any] = super().get_params(deep=False)
        constants = self.consts if deep and isinstance(self.consts, Mapping) else {}
        return options | {_NESTED + name if name in options else name: value for name, value in constants.items()}

    def set_params(self, **params: Any) -> Self:
        """Set options and constants, and return the estimator. A constant goes by its name, or by `consts__NAME`."""
        options = self._get_param_names()
        super().set_params(**{name: value for name, value in params.items() if name in options})
        self._set_constants(
            {name.removeprefix(_NESTED): value for name, value in params.items() if name not in options}
        )
        return self

    @tables.as_value_errors()
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, *, X_val: Any = None, y_val: Any = None) -> Self:
        """Compile the model and train it. `X_val` and `y_val` are validation data, in place of the share `valid`."""
        if X_val is None and y_val is not None:
            raise UsageError("y_val needs X_val")
        before = dict(vars(self))
        for name in _LEARNED:
            self.__dict__.pop(name, None)
        try:
            self._train(X, y, sample_weight, X_val, y_val)
        except BaseException:  # a fit that fails leaves the estimator as it was
            self.__dict__.clear()
            self.__dict__.update(before)
            raise
        return self

    def _train(self, x: Any, y: Any, weights: Any, x_val: Any, y_val: Any) -> None:
        source, constants, schema = self._source(), self._constants(), self._schema()
        sizes = size_constants(source)
        inputs, output = schema.with_role("input"), self._output()
        # Whether the model has a constant for its number of columns, which the user has left for X to set.
        has_free_width = sizes.width is not None and sizes.width not in constants
        x = tables.checked(self, x, inputs, True, has_free_width)
        if output is not None and not output.shape:
            y, y_val = tables.single_values(y), tables.single_values(y_val)
        if y is None and self._kind() and schema.parameters and not tables.is_by_name(x, inputs):
            raise DataError("there are no labels to train on: fit requires y to be passed, but the target y is None")
        if has_free_width and not tables.is_by_name(x, inputs) and hasattr(self, "n_features_in_"):
            constants[str(sizes.width)] = self.n_features_in_
        given = [labels for labels in (y, y_val) if self._kind() == "classifier" and np.iterable(labels)]
        seen_classes = classes.distinct(itertools.chain(*given))
        if seen_classes and sizes.classes and sizes.classes not in constants:
            counted = constants | {sizes.classes: len(seen_classes)}
            if self._takes_the_same_inputs(sizes.open_source, counted, constants):
                source, constants = sizes.open_source, counted

        model = self.model_ = self._compile(source, constants)
        if seen_classes and not self._declared_labels():
            classes.require_discrete(seen_classes)
        elif seen_classes:
            self.class_labels_ = classes.labels_for(seen_classes, self._declared_labels())
        dataset, self.history_ = self._read(x, y, weights), []
        if len(model.params) or model.engine.program.schema.is_open:  # the constants of any other can still be searched
            valid = self.valid if x_val is None else self._read(tables.checked(self, x_val, inputs, False), y_val)
            options = {name: getattr(self, name) for name in _TRAINING}
            self.history_ = model.fit(dataset, valid, **options, progress=False)
        if labels := self._labels():
            self.classes_ = classes.as_array(classes.in_order(self.class_labels_ or labels))

    def _takes_the_same_inputs(self, source: Source, constants: Mapping[str, Any], before: Mapping[str, Any]) -> bool:
        """Whether this changed source is sound, with the inputs that the model has under the constants `before`."""
        try:
            changed, original = _schema_of(source, constants), _schema_of(self._source(), before)
        except ModelError:
            return False
        return changed.with_role("input") == original.with_role("input")

    @tables.as_value_errors()
    def predict(self, X: Any) -> Any:
        """The best output for each sample.

        The result is an array if the one output has a fixed shape, or else a list; for several outputs, a list of
        dicts.
        """
        answers, output = self._answers(self._read(self._checked(X))), self._output()
        if output is None:
            names = [field.name for field in self.model_.engine.program.schema.with_role("output")]
            return [{name: answer[name] for name in names} for answer in answers]
        values = [answer[output.name] for answer in answers]
        if output.outer:
            return Predictions(values)
        dtype = self.classes_.dtype if hasattr(self, "classes_") else float if output.kind == "real" else int
        return np.array(self._as_classes(values), dtype).reshape(len(values), *output.inner)

    @available_if(lambda self: self._kind() == "classifier")  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> Array:
        """Each class's probability, as [sample, class], in the order of `classes_`."""
        rows = self._marginals(X)
        column_of = {label: column for column, label in enumerate(self._as_classes(self._labels()))}
        columns = [column_of[label] for label in self.classes_.tolist()]
        table = np.array(rows, float).reshape(len(rows), len(column_of))[:, columns]
        return np.asarray(table / table.sum(1, keepdims=True))

    def predict_marginals(self, X: Any) -> list[Any]:
        """For each element of each sample's output, a dict from its labels to their probabilities."""
        rows, labels = self._marginals(X), self._as_classes(self._labels())

        def named(probabilities: Any) -> Any:
            if probabilities.ndim > 1:
                return list(map(named, probabilities))
            return dict(zip(labels or range(len(probabilities)), probabilities.tolist(), strict=True))

        return Predictions(map(named, rows))

    @tables.as_value_errors()
    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The accuracy over the labelled elements of discrete outputs; R² if all outputs are real."""
        x, output, is_unknown = self._checked(X), self._output(), np.zeros(0, bool)
        y = tables.single_values(y) if output is not None and not output.shape else y
        if self._kind() == "classifier" and np.iterable(y):
            # A class that training never saw, as a fold may have, is no error: its samples count as wrong.
            index, y = LabelIndex(self.classes_.tolist()), list(y)
            unknown = {label for label in classes.distinct(y) if index.find(label) is None}
            is_unknown = np.array([np.isscalar(label) and label in unknown for label in y], bool)
            y = [self.classes_[0] if flag else label for label, flag in zip(y, is_unknown, strict=True)]
        dataset = self._read(x, y, sample_weight)
        return scores.score(self.model_, dataset, self._answers(dataset), np.flatnonzero(is_unknown))

    def __sklearn_tags__(self) -> Any:
        tags, kind = super().__sklearn_tags__(), self._kind()
        tags.estimator_type, tags.target_tags.required, tags.input_tags.sparse = kind, kind is not None, True
        tags.classifier_tags = ClassifierTags() if kind == "classifier" else None
        tags.regressor_tags = RegressorTags() if kind == "regressor" else None
        return tags

    def _set_constants(self, values: Mapping[str, Any]) -> None:
        """Add to `consts`. Only a name that a valid model lacks is refused here; `fit` reports any other fault."""
        if not values or not isinstance(self.consts, Mapping | None):
            return
        try:
            statements, faults = parse_model(self._source())
        except EbmError:
            pass
        else:
            known = [node.name.text for node in statements if isinstance(node, tree.Const)]
            unknown = [name for name in values if name not in known]
            if unknown and not faults:
                choices = [*known, *self._get_param_names()]
                raise UnknownOption(unknown_choice("constant or option", unknown[0], choices))
        self.consts = self._own_constants() | dict(values)  # a new dict, since the old one is the caller's

    def _own_constants(self) -> dict[str, Any]:
        if not isinstance(self.consts, Mapping | None):
            raise UsageError(f"consts maps the names of constants to their values; it cannot be {self.consts!r:.40}")
        return dict(self.consts or {})

    def _constants(self) -> dict[str, Any]:
        """The constants of a `Model` that was given, overridden by the estimator's own."""
        return {**(self.model.engine.constants if isinstance(self.model, Model) else {}), **self._own_constants()}

    def _source(self) -> Source:
        model = self.model
        if isinstance(model, Model):
            return model.compilation.origin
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

    def _compile(self, source: Source, constants: Mapping[str, Any]) -> Model:
        options: dict[str, Any] = {"backend": "auto", "dtype": "float32", "threads": None, "inference": "auto"}
        if isinstance(self.model, Model):
            options |= {
                "backend": self.model.engine.requested_backend,
                "threads": self.model.engine.requested_threads,
                "dtype": self.model.engine.dtype,
                "inference": self.model.inference,
            }
        options |= {name: value for name in options if (value := getattr(self, name)) is not None}
        model = Model(source, constants, **options)
        if isinstance(self.model, Model):
            model.latents = self.model.engine.chosen_latents
        for warning in model.compilation.warnings:
            warn(warning)
        return model

    def _fitted(self) -> Model:
        if not hasattr(self, "model_"):
            raise NotFitted("this Estimator is not fitted yet; call fit first")
        return self.model_

    def _schema(self) -> Schema:
        if hasattr(self, "model_"):
            return self.model_.engine.program.schema
        return _schema_of(self._source(), self._constants())

    def _output(self) -> Field | None:
        """The model's output, if it has just one. scikit-learn asks before `fit`, which is where faults are shown."""
        try:
            outputs = self._schema().with_role("output")
        except EbmError:
            return None
        return outputs[0] if len(outputs) == 1 else None

    def _kind(self) -> str | None:
        """scikit-learn's estimator type: "classifier", "regressor", or None for a structured output."""
        output = self._output()
        if output is not None and output.kind == "real":
            return None if output.outer else "regressor"
        has_classes = output is not None and (output.kind == "label" or isinstance(output.values, int))
        return "classifier" if output is not None and has_classes and not output.shape else None

    def _labels(self) -> list[Label]:
        """The labels of the one output; none if it is real, or if its range differs by sample."""
        output = self._output()
        if output is not None and output.kind == "label":
            return list(self.model_.engine.vocabulary.labels(output.values))
        return list(range(output.values)) if output is not None and isinstance(output.values, int) else []

    def _declared_labels(self) -> list[Label]:
        """The labels that the model's text declares; none for an `auto` domain, whose labels come from the data."""
        output = self._output()
        is_auto = output is not None and output.kind == "label" and self._schema().domain(output.values).values is None
        return [] if is_auto else self._labels()

    def _as_classes(self, labels: list[Any]) -> list[Any]:
        """The classes of y that these labels of the model stand for."""
        class_of = {label: class_ for class_, label in self.class_labels_.items()}
        return [class_of[label] for label in labels] if class_of else labels

    def _checked(self, x: Any) -> Any:
        return tables.checked(self, x, self._fitted().engine.program.schema.with_role("input"), False)

    def _read(self, x: Any, y: Any = None, weights: Any = None) -> Dataset:
        if self.class_labels_ and y is not None:
            y = [self.class_labels_.get(value, value) if np.isscalar(value) else value for value in y]
        weights = np.asarray(weights) if hasattr(weights, "__array__") else weights
        dataset = self.model_.read(samples.read(self.model_, x, y), weights=weights)
        if len(dataset) and not dataset.weight_of_each.any():
            raise DataError("every sample's weight is zero")
        return dataset

    def _answers(self, dataset: Dataset) -> list[Answer]:
        answers = self.model_.predict(dataset, latents=self.latents)
        if count := sum(not answer.exact for answer in answers):  # an array of labels cannot say so itself
            warn(f"{count} of {len(answers)} predictions are approximate; model_.predict says which")
        return answers

    @tables.as_value_errors()
    def _marginals(self, x: Any) -> list[Array]:
        model, output = self._fitted(), self._output()
        if output is None or output.kind == "real" or output.is_sequence:
            raise UsageError("this needs a model with one discrete output, which is no sequence; see model_.marginals")
        return [to_host(by_name[output.name]) for by_name in model.marginals(self._read(self._checked(x)))]


def _schema_of(source: Source, constants: Mapping[str, Any]) -> Schema:
    """The model's inputs, outputs and parameters. A size that has no default, and is left to the data, counts as 2."""
    constants = {**dict.fromkeys(size_constants(source).without_default, 2), **constants}
    try:
        pickled = pickle.dumps(constants)  # arrays cannot be a cache's key
    except (pickle.PicklingError, AttributeError):
        return check_model(source, constants).schema
    return _cached_schema(source, pickled)


@functools.lru_cache(maxsize=16)
def _cached_schema(source: Source, constants: bytes) -> Schema:
    return check_model(source, pickle.loads(constants)).schema
