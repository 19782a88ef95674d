"""Says what a comparison cannot show of a model with plugins, noise, fused operators, a state or few labels."""

import shlex
from collections.abc import Iterator

from mpsearch.model.graph import Model
from mpsearch.observe.feedback import as_flags, likely_states
from mpsearch.observe.reference import Reference
from mpsearch.records.errors import some
from mpsearch.similarity import Comparer

_MOST_FLAGS = 4


def caveats(model: Model, reference: Reference, comparer: Comparer) -> Iterator[str]:
    if tail := model.tail:
        plugins = (f"'{name}' ({model.by_name[name].op_type})" for name in tail.plugins)
        behind = len(tail.nodes) - len(tail.plugins)
        yield (
            f"Only TensorRT or a --custom-ops library can run {some(plugins, 3)}, so similarity is taken before that, "
            f"at {some(tail.compared)}. It stays FP32{f', with {behind:,} more nodes behind it' * bool(behind)}. Not "
            f"checked: the outputs {some(name for name in model.outputs if name not in tail.compared) or 'of it'}, and "
            "its speed. Run `mpsearch verify` with --backend tensorrt."
        )
    if model.random:
        names = (f"'{node.name}' ({node.op_type})" for node in model.random)
        yield f"All runs had the same noise in place of {some(names, 3)}. The exported model draws its own."
    yield from _of_state(reference)
    score = reference.task_score(comparer, dict(enumerate(reference.outputs)))
    if score and comparer.task and comparer.goals.max_drop:
        count = comparer.task.count_answers(reference.samples[: reference.given], reference.outputs[: reference.given])
        if score.fp32_error is None:
            yield "The task's sampling error is unknown: it must be able to leave some of the samples out."
        elif count * comparer.goals.max_drop < 1:
            yield (
                f"{count:,} labels are too few to show a drop of {comparer.goals.max_drop:g}, so no answer may change "
                f"for the worse, and others still may. Give at least {3 / comparer.goals.max_drop:,.0f}."
            )


def _of_state(reference: Reference) -> Iterator[str]:
    fed: dict[str, str] = {}
    if reference.loops:
        feedback, longest = reference.loops[0].feedback, max(reference.calls.values())
        fed = dict(feedback.pairs)
        if longest < feedback.steps:
            yield (
                f"The fed-back state outgrows --max-shapes, so the loops ended after at most {longest:,} of their "
                f"{feedback.steps:,} calls."
            )
    index = reference.loudest() or 0
    sample, outputs = reference.samples[index], reference.outputs[index]
    pairs = {a: b for a, b in likely_states(sample, outputs).items() if a not in fed and b not in fed.values()}
    if pairs:
        output, name = next(iter(pairs.items()))
        flags = [f"--feed-back {shlex.quote(text)}" for text in as_flags(pairs, list(outputs), list(sample))]
        yield (
            f"'{output}' looks like the next value of '{name}'. If it is fed back, errors add up from call to call, "
            f"which was not checked. Pass {' '.join(flags[:_MOST_FLAGS])}{' and so on' * (len(flags) > _MOST_FLAGS)}."
        )


def fused_caveats(model: Model) -> list[str]:
    """Returns the warning for a model whose fused operators are only emulated."""
    kinds = some(dict.fromkeys(node.op_type for node in model.fused))
    return [
        f"ONNX Runtime's own operators ({kinds}) were emulated by rounding their operands, and not inside their "
        "kernels. Run `mpsearch verify` with --backend cuda."
    ] * bool(kinds)
