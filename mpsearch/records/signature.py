"""A model's inputs, and the shapes that an engine is built for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from mpsearch.records.base import Record
from mpsearch.records.formats import Array

Sample = dict[str, Array]
Outputs = dict[str, Array]
Shape = tuple[int, ...]


class AnnotatedSample(Sample):
    """A sample with the other arrays that were saved beside its inputs, such as its labels."""

    extras: Sample


def extras_of(sample: Sample) -> Sample:
    return sample.extras if isinstance(sample, AnnotatedSample) else {}


def annotated(sample: Sample, extras: Sample) -> Sample:
    if not extras:
        return sample
    result = AnnotatedSample(sample)
    result.extras = extras
    return result


@dataclass(frozen=True)
class InputSpec:
    """A graph input, and what the nodes that read it imply about valid values."""

    name: str
    dtype: np.dtype[Any]
    dims: tuple[int | str | None, ...] | None
    """A size, a symbol or None (unknown) per axis; None if even the rank is unknown."""
    table_rows: int | None = None
    """The size of the smallest table that this input indexes."""
    channels: int | None = None
    """The input channels of a convolution that reads it."""
    padding_id: int | None = None
    """The value that the graph tests an integer input for, as it does to find padded tokens."""
    is_added: bool = False
    """Whether it goes straight into an Add, as a mask of 0 and a large negative number does."""
    is_projected: bool = False
    """Whether a constant matrix multiplies it, so that its last axis holds features."""


@dataclass(frozen=True, eq=False)
class CaseInput:
    """One of the user's samples, or a stress case, which stands for an input that the samples lack."""

    label: str
    """A sample's name. That of any other kind completes "the similarity ...", as "with zero padding" does."""
    kind: Literal["sample", "counterexample", "corner", "padding", "empty row", "steady", "range"]
    sample: Sample
    finite_only: bool = False
    """Nobody reads its results, so they need only be finite."""
    seconds: float = 0.0
    """For a corner that is larger than the samples: about how long two cores take to emulate it."""
    id: str = ""
    """The same on every run and machine. By default it is a hash of the label and the values."""

    @property
    def name(self) -> str:
        return self.label if self.kind == "sample" else f"a sample {self.label}"


class ShapeRange(Record):
    min: Shape
    opt: Shape
    max: Shape

    def holds(self, shape: Shape) -> bool:
        return all(low <= size <= high for low, size, high in zip(self.min, shape, self.max, strict=False))


ShapeProfile = dict[str, ShapeRange]
"""An optimisation profile: the range of each input."""


def profile_for(sample: Sample, profiles: Sequence[ShapeProfile]) -> int | None:
    """Returns the number of the last profile that holds the sample, or None."""
    fitting = (all(item.holds(sample[name].shape) for name, item in profile.items()) for profile in profiles)
    return max((number for number, fits in enumerate(fitting) if fits), default=None)


def show_shape(dims: Sequence[int | str | None] | None) -> str:
    if dims is None:
        return "any shape"
    return "x".join("?" if dim is None else str(dim) for dim in dims) or "scalar"
