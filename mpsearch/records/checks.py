"""What was learned about winners after the search: whether they build, and how they do on `--validate-data`."""

from mpsearch.records.base import Record
from mpsearch.records.front import Goals
from mpsearch.records.measurement import Scores
from mpsearch.records.reasons import Cause, Reason


class Refusal(Record):
    """A model was refused with these nodes in a narrow format, and accepted with them in FP32."""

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
    def refused(self) -> dict[int, Reason]:
        """The reason for each refused node, by position."""
        return {position: Reason(Cause.BUILD, item.reason) for item in self.refusals for position in item.nodes}


class BuildOutcome(Record):
    """What the build check says of the model that is exported."""

    built: bool | None = None
    """None if no build was tried, or none came to an end."""
    builder: str | None = None
    warnings: tuple[str, ...] = ()
    missed: tuple[str, ...] = ()


class FinalRun(Record):
    """What running the chosen point once more showed."""

    metrics: dict[str, dict[str, float]] = {}
    """The similarity on the search's samples, by output and metric."""
    validation: Validation | None = None
    warnings: tuple[str, ...] = ()
    missed: tuple[str, ...] = ()
