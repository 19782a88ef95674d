"""The headroom test asks what is left of a candidate if its values grow by `--headroom` on unseen data."""

from mpsearch.analysis.scoring import EmulatedScorer
from mpsearch.records.assignment import Assignment
from mpsearch.records.measurement import Scores


def with_headroom(scorer: EmulatedScorer, assignment: Assignment, scores: Scores) -> Scores:
    """Lowers `cautious` to what is left if the values within the headroom of overflow do overflow."""
    reference, touching = scorer.reference, scorer.model.touching
    narrow = {precision: assignment.where(precision) for precision in assignment.precisions}
    at_risk = [name for key, nodes in narrow.items() for name in scorer.stressed[key] if nodes[touching[name]].any()]
    if not at_risk or scorer.headroom == 1 or not scores.similarity:
        return scores
    samples = (
        reference.peak_samples(at_risk) if reference.peaks.keys() >= set(at_risk) else range(len(reference.samples))
    )
    stressed = scorer.on(assignment, samples, scorer.headroom).outputs
    outputs = {
        name: score.model_copy(update={"cautious": min(score.cautious, stressed[name].lowest)})
        for name, score in scores.outputs.items()
    }
    return scores.model_copy(update={"outputs": outputs})
