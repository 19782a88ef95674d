"""What was learned about winners after the search: whether they build, and how they do on `--validate-data`."""

from mpsearch.records.base import Record
from mpsearch.records.front import Goals
from mpsearch.records.measurement import Scores


class Refusal(Record):
    """Nodes with which in FP16 a model was refused, and with which in FP32 it was not."""

    nodes: tuple[int, ...]
    reason: str


class Validation(Record):
    similarity: float
    scores: Scores | None = None
    """None for a figure that only an earlier manifest recorded."""

    def missed(self, goals: Goals) -> list[str]:
        """A sentence for each goal that the validation samples miss."""
        if self.scores is None:
            low = self.similarity < (floor := min(goals.floors.values()))
            found = [f"the similarity is {self.similarity:.6g}, short of {floor:g}"] if low else []
        elif self.scores.failure:
            found = [f"the model does not run: {self.scores.failure.removesuffix('.')}"]
        else:
            found = [f"the {text}" for text in goals.shortfalls(self.scores)]
        return [f"On --validate-data, {text}. Add such samples to --data." for text in found]


class Checks(Record):
    built: dict[str, str] = {}
    """The builder's name and version, by assignment key."""
    refusals: tuple[Refusal, ...] = ()
    validations: dict[int, Validation] = {}
    """By trial."""

    def with_validation(self, trial: int, validation: Validation) -> "Checks":
        return self.model_copy(update={"validations": self.validations | {trial: validation}})

    @property
    def refused(self) -> dict[int, str]:
        """The reason for each refused node, by position."""
        return {position: refusal.reason for refusal in self.refusals for position in refusal.nodes}


class BuildOutcome(Record):
    """Of the model that is exported."""

    built: bool | None = None
    """None if no build was tried, or none came to an end."""
    builder: str | None = None
    warnings: tuple[str, ...] = ()
    missed: tuple[str, ...] = ()
