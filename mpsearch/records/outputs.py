"""What each output is, as the default metric reads it from the graph and the samples. See docs/similarity.md."""

from typing import Literal

from pydantic import Field

from mpsearch.records.base import Record


class Part(Record):
    """Elements of an output that are scored together: all of them, or some positions along one axis."""

    axis: int | None = Field(None, description="Null for the whole output.")
    period: int = Field(1, ge=1, description="The positions repeat after this many; often the axis's size.")
    spans: tuple[tuple[int, int], ...] = Field((), description="The positions, each span without its end.")
    growth: tuple[tuple[float, float], ...] = Field(
        (), description="If given, nothing repeats: each span's ends move by this much per position beyond `period`."
    )
    typical: float = Field(0.0, description="The root mean square on the median sample.")
    least_norm: float = Field(0.0, description="An error is never divided by a smaller norm.")

    def positions(self) -> str:
        return ",".join(str(start) if end == start + 1 else f"{start}:{end}" for start, end in self.spans)


class Filler(Record):
    """A value that stands for no result, such as -1 in unused rows or -1e9 in masked ones."""

    value: float
    tolerance: float = Field(0.0, description="How far from `value`, relatively, an element still is a filler.")


class Ranking(Record):
    """The output's rows are in the order of a TopK's result."""

    node: str
    axis: int


class OutputKind(Record):
    kind: Literal["values", "levels", "labels"] = Field(
        description="Floats; integers that round a float, such as pixels; or integers that must be equal."
    )
    parts: tuple[Part, ...] = ()
    fillers: tuple[Filler, ...] = ()
    ranking: Ranking | None = None

    def describe(self) -> str:
        """A phrase for people."""
        words = [{"values": "numbers", "levels": "rounded numbers", "labels": "labels"}[self.kind]]
        for axis in dict.fromkeys(part.axis for part in self.parts if part.axis is not None):
            spans = [part.positions() for part in self.parts if part.axis == axis]
            shown = " | ".join(span if len(span) <= 24 else f"{span[:20]}..." for span in spans)
            words.append(f"in parts along axis {axis} ({shown})")
        if self.fillers:
            words.append(f"without the filler {' and '.join(f'{filler.value:.3g}' for filler in self.fillers)}")
        if self.ranking:
            words.append(f"in rows that '{self.ranking.node}' ranks")
        return ", ".join(words)
