"""Small models whose FP16 fault one relative L2 error on the samples misjudges, or that only a build shows."""

import zlib
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto as T
from onnx import helper, numpy_helper

from tests import cases
from tests.cases import D

CASES = {}


class Net(cases.Net):
    """`unseen` is true while held-out samples are drawn."""

    unseen = False

    def ops(self, count, kind, *operands, **attributes):
        first = self.op(kind, *operands, **attributes)
        self.nodes[-1].output.extend(f"{first}{k}" for k in range(1, count))
        return list(self.nodes[-1].output)

    def typed(self, value, dtype):
        self.weights.append(numpy_helper.from_array(np.asarray(value).astype(dtype), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def overflowing_norm(self, h):
        """A spelled-out LayerNorm whose square overflows: in FP16 the result is finite and wrong."""
        h = self.centre(self.linear(h, gain=150))
        with self.fp32():
            deviation = self.root_mean_square(h)
        return self.op("Div", h, deviation)


@dataclass(frozen=True)
class FieldCase:
    build: object
    macs: float = 1.0
    """The FP16 share of multiply-adds with the known answer."""
    judge: str = "plain"
    """How its user would take the error."""
    flags: tuple = ()
    samples: tuple = (4, 4)
    timed: int | None = None
    """A size for `axis` of the first input, which becomes dynamic: at the samples' own size FP16 buys nothing."""
    axis: int = 0


def case(**fields):
    return lambda build: CASES.setdefault(build.__name__, FieldCase(build, **fields))


@case(macs=0.5714, timed=4096, axis=1)
def lstm_sequence_lengths(n):
    """A bidirectional LSTM over padded sequences: with sequence_lens, TensorRT parses it only in FP32."""
    h = n.mlp(n.input("x", [12, 2, D]))
    lengths = n.input("lengths", [2], lambda rng, _: [12, rng.integers(3, 12)], np.int32)
    weights = n.random(2, 2 * D, D, fan_in=D), n.random(2, 2 * D, D // 2, fan_in=D), n.random(2, 4 * D, fan_in=100)
    with n.fp32():
        states = n.op("LSTM", h, *weights, lengths, hidden_size=D // 2, direction="bidirectional")
    n.output(n.mlp(n.op("Reshape", n.op("Transpose", states, perm=[0, 2, 1, 3]), [0, 0, D])), [12, 2, D])


@case(judge="boxes_and_scores", timed=1024)
def packed_boxes_scores(n):
    """Pixel boxes and class scores share one output; FP16 wrecks the scores, and the boxes' size hides it."""
    h = n.mlp(n.input("x", [1, 64, D]))
    boxes = n.op("Mul", n.op("Sigmoid", n.linear(n.mlp(h), D, 4)), 640.0)
    scores = n.op("Sigmoid", n.op("Sub", n.linear(n.overflowing_norm(h), D, 8, gain=2), 2.0))
    n.output(n.op("Concat", boxes, scores, axis=2), [1, 64, 12])


@case(judge="row_sets", timed=4096, axis=2)
def topk_query_order(n):
    """A detector returns its 100 best of 1024 proposals by score; FP16 only swaps rows whose scores nearly tie."""
    h = n.op("Reshape", n.convs(n.convs(n.input("x", [1, 3, 32, 32]), 3)), [8, -1])
    h = n.linear(n.op("Transpose", h, perm=[1, 0]), 8, D)
    _, best = n.ops(2, "TopK", n.op("ReduceMax", n.linear(h, D, 4), axes=[1], keepdims=0), [100], axis=0)
    n.output(n.linear(n.mlp(n.op("Gather", h, best, axis=0)), D, 8), [100, 8])


@case(judge="pixels", timed=512)
def uint8_image_io(n):
    """An image filter takes and returns uint8 pixels; FP16 moves a few of them by one grey level."""
    image = n.input("image", [1, 3, 24, 24], lambda rng, _: rng.integers(0, 256, (1, 3, 24, 24)), np.uint8)
    x = n.op("Div", n.op("Cast", image, to=T.FLOAT), 255.0)
    h = n.op("Add", x, n.conv(n.op("Relu", n.convs(n.convs(x, 3))), 8, 3, gain=0.5))
    n.output(
        n.op("Cast", n.op("Round", n.op("Mul", n.op("Clip", h, 0.0, 1.0), 255.0)), to=T.UINT8), [1, 3, 24, 24], T.UINT8
    )


@case(flags=["--max-shapes", "x:1x8000x32"])
def long_input_pooling(n):
    """A sum over time fits FP16 on the samples' 200 frames, but not on the 8000 that --max-shapes declares."""
    x = n.input("x", ["batch", "time", D], lambda rng, i: rng.normal(size=(1, (2000 if n.unseen else 50) * (i + 1), D)))
    h = n.op("Relu", n.linear(n.mlp(x), gain=6))
    with n.fp32():
        frames = n.op("Cast", n.op("Gather", n.op("Shape", x), 1), to=T.FLOAT)
        power = n.op("Div", n.op("ReduceSum", n.op("Mul", h, h), [1], keepdims=0), frames)
    n.output(n.mlp(n.op("Sqrt", power)), ["batch", D])


@case(flags=["--max-shapes", "x:4096x32"])
def float_loop_counter(n):
    """A loop tests its counter as a float, as tf2onnx writes it. FP16 counts exactly only up to 2048."""
    x = n.input("x", ["time", D], lambda rng, i: rng.normal(size=((2049 if n.unseen else 20) + 4 * i, D)))
    h, outer = n.mlp(x), n.nodes
    length = n.op("Gather", n.op("Shape", x), 0)
    n.nodes = []
    state = n.op("Tanh", n.op("Add", n.op("Gather", h, "step", axis=0), n.linear("state", gain=0.5)))
    with n.fp32():
        more = n.op("Less", n.op("Cast", n.op("Add", "step", 1), to=T.FLOAT), n.op("Cast", length, to=T.FLOAT))
    info = helper.make_tensor_value_info
    given = [info("step", T.INT64, []), info("go", T.BOOL, []), info("state", T.FLOAT, [1, D])]
    body = helper.make_graph(n.nodes, "body", given, [info(more, T.BOOL, []), info(state, T.FLOAT, [1, D])])
    n.nodes = outer
    n.output(n.mlp(n.op("Loop", length, n.typed(True, np.bool_), np.zeros((1, D)), body=body)), [1, D])


@case(macs=0.8441, samples=(8, 100))
def predicted_durations(n):
    """Predicted durations are rounded up and set the output's length; FP16 may move one."""
    with n.fp32():
        h = n.mlp(n.input("x", [24, D]))
        steps = n.op("Ceil", n.op("Mul", n.op("Exp", n.linear(h, D, 1, gain=0.4)), 4.0))
        ends = n.op("CumSum", n.op("Cast", steps, to=T.INT64), 0)
    frames = n.op("Range", 0, n.op("ReduceMax", ends, keepdims=0), 1)
    token = n.op("ReduceSum", n.op("Cast", n.op("GreaterOrEqual", frames, ends), to=T.INT64), [0], keepdims=0)
    n.output(n.mlp(n.op("Gather", h, token, axis=0)), ["frames", D])


def write(name, folder):
    """Writes model.onnx, search/ and heldout/, and returns the flags that a user would add."""
    chosen, seed = CASES[name], zlib.crc32(name.encode())
    n, flags = Net(seed, 0), list(chosen.flags)
    chosen.build(n)
    if chosen.timed:
        shape = [dim.dim_value for dim in n.inputs[0].type.tensor_type.shape.dim]
        size, shape[chosen.axis] = shape[chosen.axis], chosen.timed
        flags += ["--shapes", f"{n.inputs[0].name}:{'x'.join(map(str, shape))}"]
        for value in (*n.inputs, *n.outputs):
            dims = value.type.tensor_type.shape.dim
            if dims[at := min(chosen.axis, len(dims) - 1)].dim_value == size:
                dims[at].dim_param = "batch"
    for part, split in enumerate(("search", "heldout"), 1):
        (folder / split).mkdir(parents=True)
        rng, n.unseen = np.random.default_rng([seed, part]), split == "heldout"
        for index in range(chosen.samples[part - 1]):
            np.savez(folder / split / f"{index}.npz", **{key: draw(rng, index) for key, draw in n.draws.items()})
    graph = helper.make_graph(n.nodes, name, n.inputs, n.outputs, n.weights)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), folder / "model.onnx"
    )
    return flags
