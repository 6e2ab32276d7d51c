"""Checks the options of a training run, and chooses the optimiser that suits a model and its loss.

"bcfw" is block-coordinate Frank-Wolfe, which solves the dual of a hinge loss. The *free* parameters are those that are
not frozen.
"""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ebmdsl.compiler.semantics import curvature
from ebmdsl.compiler.semantics.graph import Formula, Graph
from ebmdsl.errors import UsageError, unknown_choice
from ebmdsl.inference.plan import Plan
from ebmdsl.learn.stochastic import SCHEDULES
from ebmdsl.program.program import Loss
from ebmdsl.runtime.arguments import valid_integer

# Each optimiser, with the options that it takes.
_STOCHASTIC_OPTIONS = ("learning_rate", "batch_size", "rate_schedule", "average")
OPTIMIZERS = {
    "lbfgs": ("tolerance",),
    "owlqn": ("tolerance",),
    "sgd": _STOCHASTIC_OPTIONS,
    "adagrad": _STOCHASTIC_OPTIONS,
    "adam": _STOCHASTIC_OPTIONS,
    "perceptron": ("learning_rate", "batch_size", "average"),
    "bcfw": ("batch_size", "tolerance"),
}


@dataclass(frozen=True)
class Settings:
    """The checked options of `Model.fit`. None stands for the default, which may depend on the data."""

    optimizer: str
    epochs: int | None
    seed: int
    frozen: tuple[str, ...]  # the names of the parameters to leave as they are
    patience: int | None  # stop after this many epochs with no gain on the validation data
    starts: int | None  # how many starting points to try
    may_try_dual: bool  # whether to try bcfw first: the user chose nothing, and the loss is a convex hinge
    may_warm_up: bool  # whether Adam may come first: lbfgs is only the default, and runs until it converges
    learning_rate: float | None
    batch_size: int | None
    rate_schedule: str | None
    average: bool | None  # whether the result is the mean of the iterates
    tolerance: float | None


@dataclass(frozen=True)
class TrainingTask:
    """A model's checked graph and the loss to train it with, as a checked `formula` and as compiled code."""

    graph: Graph
    plan: Plan  # the model's inference algorithms
    formula: Formula
    loss: Loss
    is_sampled: bool  # whether its gradients come from random draws

    def settings(
        self, optimizer: Any, epochs: Any, seed: Any, freeze: Any, patience: Any, starts: Any, **options: Any
    ) -> Settings:
        """Checks the arguments of `Model.fit`, and chooses an optimiser if none is named.

        `options` are the fields of `Settings` from `learning_rate` on. Raises a UsageError for a bad value, an option
        that the optimiser lacks, or an optimiser that cannot train this model with this loss.
        """
        frozen, given = self._frozen(freeze), [name for name, value in options.items() if value is not None]
        if epochs != 0:
            self._require_fixed_constraints(frozen)
        name = self._default_optimizer(frozen, given) if optimizer is None else str(optimizer).lower().replace("-", "")
        if name not in OPTIMIZERS:
            raise UsageError(unknown_choice("optimizer", optimizer, OPTIMIZERS))
        if reason := self._why_unsuitable(name, frozen):
            raise UsageError(f"{name} does not fit: {reason}; {self._default_optimizer(frozen, [])} does")
        for option in given:
            if option not in OPTIMIZERS[name]:
                takers = ", ".join(other for other, accepted in OPTIMIZERS.items() if option in accepted)
                raise UsageError(f"{name} takes no {option.replace('_', ' ')}; that is for {takers}")
        for option in ("learning_rate", "tolerance"):
            value = options[option]
            if value is not None and not (isinstance(value, numbers.Real) and 0 < float(value) < math.inf):
                raise UsageError(f"the {option.replace('_', ' ')} is a positive number; not {value!r}")
        if options["rate_schedule"] not in (None, *SCHEDULES):
            raise UsageError(unknown_choice("rate schedule", options["rate_schedule"], SCHEDULES))
        if options["batch_size"] is not None:
            options["batch_size"] = valid_integer("the batch size", options["batch_size"], 1)
        epochs = None if epochs is None else valid_integer("epochs", epochs, 0)
        patience = None if patience is None else valid_integer("patience", patience, 1)
        starts = None if starts is None else valid_integer("starts", starts, 1)
        if starts and starts > 1 and self.loss.takes_samples:
            raise UsageError(f"several starts cannot be compared under {self.loss.text}, whose value measures no fit")
        has_no_choices = optimizer is None and epochs is None
        # The labels of a lattice may leave several paths, and then a hinge is not convex.
        suits_dual = name == "adam" and not (given or self.plan.paths or self._why_unsuitable("bcfw", frozen))
        defaults = has_no_choices and suits_dual, has_no_choices and name == "lbfgs"
        return Settings(name, epochs, valid_integer("seed", seed, 0), frozen, patience, starts, *defaults, **options)

    @property
    def _parameter_names(self) -> list[str]:
        return [parameter.name for parameter in self.graph.schema.parameters]

    def _frozen(self, freeze: Any) -> tuple[str, ...]:
        """The names of the parameters that the argument `freeze` stands for."""
        frozen = tuple(freeze) if isinstance(freeze, list | tuple | set | frozenset) else (freeze,)
        for name in frozen:
            if not any(_belongs_to(parameter, name) for parameter in self._parameter_names):
                raise UsageError(f"cannot freeze: {unknown_choice('parameter', name, self._parameter_names)}")
        frozen = tuple(
            parameter for parameter in self._parameter_names if any(_belongs_to(parameter, name) for name in frozen)
        )
        if set(frozen) == set(self._parameter_names):
            raise UsageError("every parameter is frozen, so there is nothing to train")
        return frozen

    def _require_fixed_constraints(self, frozen: Sequence[str]) -> None:
        """A parameter that moves the edge of a forbidden region changes the loss, but gets no gradient."""
        rules = [rule for rule in self.graph.rules if rule.kind == "forbid" and rule.body.depends_on("continuous")]
        for name in (name for name in self._parameter_names if name not in frozen):
            if rule := curvature.nonlinear_rule(rules, [name]):
                problem = f"'{name}' cannot be trained, since it decides which real values {rule} ({rule.span}) allows"
                raise UsageError(f"{problem}; freeze it, or write a penalty in place of the constraint")

    def _default_optimizer(self, frozen: Sequence[str], given: Sequence[str]) -> str:
        """The first optimiser that suits the model and its loss, and takes all the options named in `given`."""
        for name in ("lbfgs", "perceptron", "adam", "bcfw"):
            is_apt = name != "perceptron" or not self._nonlinearity(frozen)
            is_apt &= name != "lbfgs" or not (self.graph.schema.has_nets and self._nonlinearity(frozen))
            if (
                is_apt
                and not self._why_unsuitable(name, frozen)
                and all(option in OPTIMIZERS[name] for option in given)
            ):
                return name
        return "adam"

    def _nonlinearity(self, frozen: Sequence[str]) -> str | None:
        """A message that names a factor or cost that is not linear in the free parameters; None if all are."""
        costs = [term.rule for terms in self.formula.costs.values() for term in terms]
        rule = curvature.nonlinear_rule([*self.graph.rules, *costs], set(self._parameter_names) - set(frozen))
        return f"{rule} ({rule.span}) is not linear in the parameters" if rule else None

    def _why_unsuitable(self, name: str, frozen: Sequence[str]) -> str | None:
        """Why the named optimiser cannot train this model with this loss; None if it can."""
        text = self.loss.text
        if name in ("lbfgs", "owlqn") and not self.loss.smooth:
            return f"the loss {text} has kinks, at which its line search stops early or never starts"
        if name in ("lbfgs", "owlqn") and self.is_sampled:
            return "its line search needs exact gradients, and sampling gives noisy ones"
        if name == "perceptron" and not curvature.is_perceptron(self.formula):
            return f"its updates are those of the loss perceptron(), not of {text}"
        if name != "bcfw":
            return None
        if not curvature.is_hinge_like(self.formula) or curvature.is_perceptron(self.formula):
            return f"it solves the dual of a hinge, such as structured_hinge() or hinge(), and {text} is none"
        if self.plan.searches_real_values or self.loss.drawn:
            return "it needs each worst answer exactly, and with real variables or sampling it cannot have that"
        if self.plan.program.has_latents:
            return "it needs a convex objective, and with latents a hinge is not convex"
        return (problem := self._nonlinearity(frozen)) and f"it needs a convex objective, and {problem}"


def _belongs_to(parameter: str, name: Any) -> bool:
    """Whether `name` is that of the parameter, or of the net or the layer that holds it."""
    return f"{parameter}.".startswith(f"{name}.")
