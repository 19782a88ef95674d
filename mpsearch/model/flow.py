"""Which values each tensor is computed from, followed exactly through the bodies of If, Loop and Scan."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from mpsearch.model.graph import Model, Node
from mpsearch.model.protos import bodies, is_standard

Links = Mapping[str, Sequence[str]]


def value_sources(model: Model) -> dict[str, list[str]]:
    """For each written tensor, those whose values it depends on. A tensor's shape is no such value."""
    return {name: [*filter(None, reads)] for node in model.nodes for name, reads in _links(node) if name}


def reversed_links(links: Links) -> dict[str, list[str]]:
    users: dict[str, list[str]] = {}
    for name, sources in links.items():
        for source in sources:
            users.setdefault(source, []).append(name)
    return users


def reachable(starts: Iterable[str], links: Links, enters: Callable[[str], bool] = lambda _: True) -> set[str]:
    """`starts`, and the tensors that `links` lead to through those that `enters` accepts."""
    found = set(starts)
    pending = list(found)
    while pending:
        for name in links.get(pending.pop(), ()):
            if name not in found and enters(name):
                found.add(name)
                pending.append(name)
    return found


def from_inputs(model: Model, users: Links) -> set[str]:
    """The tensors that depend on the values of an input, or on what a body is handed. `users` are reversed sources."""
    inputs = (info.name for info in model.proto.graph.input if info.name not in model.constants)
    return reachable(
        [*inputs, *(name for node in model.nodes for name in node.writes[len(node.proto.output) :])], users
    )


def _links(node: Node) -> Iterator[tuple[str, Sequence[str]]]:
    proto = node.proto
    inputs, results = list(proto.input), [[info.name for info in body.output] for body in bodies(proto)]
    if is_standard(proto, "If"):
        for name, *branches in zip(proto.output, *results, strict=False):
            yield name, [*inputs, *branches]
    elif is_standard(proto, "Loop", "Scan"):
        (returned,), handed = results, [info.name for info in bodies(proto)[0].input]
        if proto.op_type == "Loop":
            # The iteration number depends on nothing, and the condition is carried like any other value.
            yield handed.pop(0), []
            inputs, outputs = [*inputs[1:], ""], ["", *proto.output]
            carried = len(handed)
        else:
            inputs, outputs = inputs[-len(handed) :], list(proto.output)
            carried = len(handed) - node.attribute("num_scan_inputs")
        for slot, name in enumerate(handed):
            yield name, [inputs[slot], *returned[slot : slot + (slot < carried)]]
        for slot, (name, result) in enumerate(zip(outputs, returned, strict=False)):
            yield name, [result, *inputs[slot : slot + (slot < carried)]]
    else:
        used = 0 if is_standard(proto, "Shape", "Size") else 1 if is_standard(proto, "CastLike") else len(node.reads)
        for name in node.writes:
            yield name, node.reads[:used]
