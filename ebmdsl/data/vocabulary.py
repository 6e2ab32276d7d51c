"""What `fit` learns from the data before any parameter: labels and features.

Labels are learned for the *domains*, or sets of labels, that a model declares `auto`. Features come by name in a
`features` input, or from the templates of a `features` statement; the folder features/ has a vocabulary for each.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.data.features.named import NamedFeatures
from ebmdsl.data.features.templates import TemplateFeatures
from ebmdsl.errors import UsageError
from ebmdsl.program.schema import Extent, Label, Schema


@dataclass(eq=False)
class Vocabulary:
    """The labels of a model's `auto` domains, and its features.

    Until it `is_learned`, encoding data adds to what it holds. After that it never changes, so that whatever was
    prepared for it stays valid; further training makes another.
    """

    schema: Schema
    learned_labels: dict[str, Sequence[Label]] = field(default_factory=dict)  # by domain
    features: dict[str, NamedFeatures | TemplateFeatures] = field(default_factory=dict)
    is_learned: bool = False
    _label_objects: dict[Extent | None, Array | None] = field(default_factory=dict, repr=False)  # a cache

    def reopened(self) -> "Vocabulary":
        """A copy that will add the labels and features of the data that it encodes next."""
        return Vocabulary(self.schema, dict(self.learned_labels), dict(self.features))

    def require_learned(self) -> None:
        """Raises a UsageError if the model takes labels or features from training data, and has seen none."""
        if self.schema.is_open and not self.is_learned:
            raise UsageError(
                "this model takes its labels or features from training data, and has seen none; "
                "train it first (0 epochs are enough to read them)"
            )

    def labels(self, domain: Extent | None) -> Sequence[Label]:
        """A domain's labels in the order of their indices, whether declared or learned."""
        values = self.schema.domain(domain).values
        if values is None and domain not in self.learned_labels:
            self.require_learned()
        return self.learned_labels[str(domain)] if values is None else values

    def label_objects(self, domain: Extent | None) -> Array | None:
        """`labels` as an array of Python objects; or None if they are the numbers from 0, and so their own indices."""
        if domain in self._label_objects:
            return self._label_objects[domain]
        objects = None if isinstance(labels := self.labels(domain), range) else np.array(labels, object)
        if self.is_learned:
            self._label_objects[domain] = objects
        return objects

    def extent(self, extent: Extent) -> int:
        """The length of an axis that is the same in every sample: a number, a domain's name, or some features' name.

        If the model has inputs from an `auto` domain, its axis has one more index, for labels that training never met.
        """
        if isinstance(extent, int):
            return extent
        if extent not in self.features:
            if any(domain.name == extent for domain in self.schema.domains):
                return len(self.labels(extent)) + self.schema.domain(extent).has_spare
            self.require_learned()
        return len(self.features[extent])
