"""Says what a comparison cannot show of a model with plugins, noise, fused operators or a state."""

import shlex
from collections.abc import Iterator

from mpsearch.model.graph import Model
from mpsearch.observe.feedback import as_flags, likely_states
from mpsearch.observe.reference import Reference
from mpsearch.records.errors import first_flags, some


def caveats(model: Model, reference: Reference) -> Iterator[str]:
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


def _of_state(reference: Reference) -> Iterator[str]:
    fed: dict[str, str] = {}
    if feedback := reference.feedback:
        longest = max(case.calls.count for case in reference.samples if case.calls)
        fed = dict(feedback.pairs)
        if longest < feedback.steps:
            yield (
                f"The fed-back state outgrows --max-shapes, so the loops ended after at most {longest:,} of their "
                f"{feedback.steps:,} calls."
            )
    case = reference.loudest() or reference.samples[0]
    sample, outputs = case.sample, case.outputs
    pairs = {a: b for a, b in likely_states(sample, outputs).items() if a not in fed and b not in fed.values()}
    if pairs:
        output, name = next(iter(pairs.items()))
        flags = [f"--feed-back {shlex.quote(text)}" for text in as_flags(pairs, list(outputs), list(sample))]
        yield (
            f"'{output}' looks like the next value of '{name}'. If it is fed back, errors add up from call to call, "
            f"which was not checked. Pass {first_flags(flags)}."
        )


def fused_caveats(model: Model) -> list[str]:
    """Returns the warning for a model whose fused operators are only emulated."""
    kinds = some(dict.fromkeys(node.op_type for node in model.fused))
    return [
        f"ONNX Runtime's own operators ({kinds}) were emulated by rounding their operands, and not inside their "
        "kernels. Run `mpsearch verify` with --backend cuda."
    ] * bool(kinds)
