"""What the FP32 model shows before any search: the reference with its variants, and what each output is."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mpsearch.analysis.corners import Corners
from mpsearch.analysis.coverage import coverage_warnings
from mpsearch.analysis.outputs import read_outputs
from mpsearch.analysis.reference import Reference, Run, open_lean, with_variant
from mpsearch.data.padding import Padding
from mpsearch.model.graph import Model
from mpsearch.model.inputs import input_specs
from mpsearch.records.errors import CandidateError
from mpsearch.records.outputs import OutputKind
from mpsearch.records.signature import ShapeRange
from mpsearch.similarity import Comparer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Observation:
    reference: Reference
    comparer: Comparer
    """It knows what the outputs are."""
    warnings: tuple[str, ...]
    """What the samples and their variants do not cover."""
    held: dict[int, str]
    """Nodes that overflow at a corner that is too large to run, each with its reason."""


@dataclass(frozen=True)
class Observer:
    """`run` gives true FP32 results: with every inner tensor if it is `on_cpu`, else the outputs alone."""

    model: Model
    run: Run
    on_cpu: bool
    custom_ops: Sequence[Path]

    def observe(
        self,
        reference: Reference,
        comparer: Comparer,
        profile: Mapping[str, ShapeRange],
        *,
        headroom: float = 1.0,
        pad: bool = False,
        kinds: Mapping[str, OutputKind] | None = None,
    ) -> Observation:
        """Adds the profile's corners, and with `pad` more padding. Outputs that `kinds` lacks are read."""
        model = self.model
        padding = Padding(input_specs(model), reference.samples)
        warnings = list(coverage_warnings(reference, padding, comparer.metrics))
        if pad and (index := reference.loudest()) is not None:
            for variant in padding.variants(reference.samples[index]):
                try:
                    reference = with_variant(model, reference, variant, self.run, comparer)
                except CandidateError as error:
                    log.debug("The FP32 model takes no input %s: %s", variant.label, error)
        corners = Corners(model, profile, padding, comparer, self.run, self._open_lean, headroom)
        reference = corners.added_to(reference)
        known = dict(kinds or {})
        known |= read_outputs(model, [name for name in comparer.automatic if name not in known], reference, self.run)
        return Observation(reference, comparer.knowing(known), (*warnings, *corners.unchecked), corners.held)

    def _open_lean(self) -> Run:
        return open_lean(self.model, self.custom_ops) if self.on_cpu else self.run
