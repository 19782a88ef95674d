"""Groups: nodes that an engine fuses, and that are tried as a unit before they are tried one by one."""

import zlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from mpsearch.model.graph import Model, Node
from mpsearch.model.kinds import Kind
from mpsearch.records.formats import Array, Mask

_LONGEST_CHAIN = 8
_FOLLOWERS = {
    Kind.HEAVY: {Kind.POINTWISE},
    Kind.POINTWISE: {Kind.POINTWISE, Kind.REDUCE},
    Kind.REDUCE: {Kind.POINTWISE},
}


def label_components(size: int, links: Iterable[Sequence[int]]) -> Array:
    """For each of `size` items, the first item of the component that `links` join it to."""
    pairs = np.array([(link[0], other) for link in links for other in link[1:]], int).reshape(-1, 2)
    graph = sparse.coo_array((np.ones(len(pairs)), (pairs[:, 0], pairs[:, 1])), shape=(size, size))
    labels = connected_components(graph, directed=False)[1]
    first: Array = np.unique(labels, return_index=True)[1][labels]
    return first


def connected_parts(model: Model, mask: Mask) -> list[Array]:
    """The positions in `mask`, split where no FP32 activation joins them."""
    links = (nodes for name, nodes in model.touching.items() if name not in model.constants)
    labels = label_components(len(mask), ([node for node in nodes if mask[node]] for nodes in links))
    return split_by(np.flatnonzero(mask), labels)


def split_by(positions: Array, labels: Array) -> list[Array]:
    ordered = positions[np.argsort(labels[positions], kind="stable")]
    return np.split(ordered, np.flatnonzero(np.diff(labels[ordered])) + 1) if len(ordered) else []


def find_groups(model: Model) -> Array:
    """A label per node: kernels with their epilogues, spelled-out norms, and attention cores."""
    links = [model.touching[name] for name in sorted(_chained_tensors(model)) if name in model.touching]
    for node in model.nodes:
        if node.op_type == "Softmax":
            back, forth = _chain(model, node, False, "MatMul"), _chain(model, node, True, "MatMul")
            links.append([item.position for item in (*back, *forth)] if back and forth else [])
        elif node.kind is Kind.REDUCE and node.op_type.startswith("Reduce"):
            links.append([item.position for item in _chain(model, node, True, "Div", "Mul", "Sub")])
    return label_components(len(model.nodes), links)


def _chained_tensors(model: Model) -> set[str]:
    """Returns the tensors whose one reader runs in their writer's kernel at any shapes."""
    fused, has_anchor = set(), set()
    for node in model.nodes:
        if node.kind is Kind.HEAVY:
            has_anchor.add(node.position)
        for name in dict.fromkeys(node.proto.input):
            writer = model.writer.get(name)
            if not writer or node.kind not in _FOLLOWERS.get(writer.kind, ()) or writer.owner != node.owner:
                continue
            sole = sum(reader.op_type != "Shape" for reader in model.readers[name]) == 1
            # A kernel has one matrix multiplication at most, and only pointwise work after it.
            clash = writer.position in has_anchor and (node.position in has_anchor or node.kind is Kind.REDUCE)
            if sole and not clash and name not in model.outputs:
                fused.add(name)
                has_anchor |= {node.position} if writer.position in has_anchor else set()
    return fused


def _chain(model: Model, start: Node, forward: bool, *ends: str) -> list[Node]:
    """The short path from `start`, through light nodes, to a node of one of the op types `ends`; empty if none."""

    def neighbours(node: Node) -> Iterator[Node]:
        if forward:
            readers = (reader for name in node.proto.output for reader in model.readers.get(name, ()))
            return (reader for reader in readers if reader.is_layer)
        return (model.writer[name] for name in node.proto.input if name in model.writer and model.is_float(name))

    paths = [[start]]
    for _ in range(_LONGEST_CHAIN):
        paths = [[*path, step] for path in paths[:4] for step in neighbours(path[-1])]
        if found := next((path for path in paths if path[-1].op_type in ends), None):
            return found
        paths = [path for path in paths if path[-1].kind in (Kind.POINTWISE, Kind.VIEW)]
    return []


def find_twins(model: Model) -> Array:
    """A label per node, equal for nodes that play the same part in repeated blocks."""
    labels = []
    for node in model.nodes:
        before = [model.writer[name].op_type if name in model.writer else "" for name in node.proto.input]
        after = sorted({reader.op_type for name in node.proto.output for reader in model.readers.get(name, ())})
        labels.append(zlib.crc32(repr((node.op_type, before, after)).encode()))
    return np.array(labels)
