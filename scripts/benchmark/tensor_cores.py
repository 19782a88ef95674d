"""Single products on a GPU, through PyTorch: their times beside the cost model, their errors beside the emulator."""

import statistics
from functools import partial

import numpy as np
import torch
from torch.nn.functional import conv2d

from mpsearch.backends.emulation.backend import Emulator
from mpsearch.backends.profiling import Probe
from mpsearch.cost.cards import card_in
from mpsearch.cost.estimates import everything_in, prices_for
from mpsearch.cost.kernels import KERNELS, Kernels
from mpsearch.cost.roofline import Roofline
from mpsearch.cost.work import measure_work
from mpsearch.similarity.metrics import relative_l2

TYPES = {
    "fp32": torch.float32,
    "tf32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "int8": torch.int8,
    "fp8": torch.float8_e4m3fn,
}
PADS = {"pads": [1] * 4}
SHAPES = {
    "MatMul, 16,384 rows of 4,096": ("MatMul", (16384, 4096), (4096, 4096), {}),
    "MatMul, 4,096 rows of 2,048": ("MatMul", (4096, 2048), (2048, 2048), {}),
    "MatMul, 3,072 rows of 768": ("MatMul", (3072, 768), (768, 768), {}),
    "MatMul, 128 rows of 768": ("MatMul", (128, 768), (768, 768), {}),
    "Conv 3 x 3, 64 x 256 x 28 x 28": ("Conv", (64, 256, 28, 28), (256, 256, 3, 3), PADS),
    "Conv 3 x 3, 1 x 256 x 14 x 14": ("Conv", (1, 256, 14, 14), (256, 256, 3, 3), PADS),
    "Conv 1 x 1, 64 x 256 x 56 x 56": ("Conv", (64, 256, 56, 56), (256, 256, 1, 1), {}),
    "Depthwise 3 x 3, 64 x 128 x 56 x 56": ("Conv", (64, 128, 56, 56), (128, 1, 3, 3), PADS | {"group": 128}),
}
CALLS = 20


def allow(tf32=False, fp16_accumulator=False):
    matmul = torch.backends.cuda.matmul
    matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
    matmul.allow_fp16_accumulation = fp16_accumulator


def kernel(op_type, shape, weight, attributes, name):
    """Returns the call, or None where PyTorch has none. INT8 writes 32-bit results, and FP8 16-bit ones."""
    x, w = (
        (torch.randn(size, device="cuda") * (30 if name == "int8" else 1)).to(TYPES[name]) for size in (shape, weight)
    )
    if op_type == "Conv":
        if name in ("int8", "fp8"):
            return None
        x, w = (item.contiguous(memory_format=torch.channels_last) for item in (x, w))
        return partial(conv2d, x, w, padding=attributes.get("pads", [0])[0], groups=attributes.get("group", 1))
    if name == "fp8":
        one = torch.ones((), device="cuda")
        return partial(torch._scaled_mm, x, w.T, one, one, out_dtype=torch.float16)
    return partial(torch._int_mm if name == "int8" else torch.mm, x, w.T)


def measured_seconds(call):
    """The median over 0.3 s of replays of a CUDA graph."""
    call()
    graph, seconds = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for _ in range(CALLS):
            call()
    while sum(seconds) < 0.3 or len(seconds) < 3:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        seconds.append(start.elapsed_time(end) / 1000)
    return statistics.median(seconds) / CALLS


def estimates(card, op_type, shape, weight, attributes):
    """The price of the middle one of three such nodes, which pays for no Cast and no Q/DQ at the ends."""
    model = Probe(op_type, 3, shape, weight, attributes).model()
    roofline, seconds = Roofline(model, measure_work(model, {"t0": shape})), {}
    for name in TYPES:
        # BF16 has FP16's price, and a Conv takes it only in a later opset than the probe's.
        kernels, precision = Kernels(tf32=name == "tf32"), {"tf32": "fp32", "bf16": "fp16"}.get(name, name)
        seconds[name] = prices_for(roofline, card, kernels, precision).by_node(everything_in(model, precision))[1]
    return seconds


def print_times(card):
    print(f"| Microseconds: measured / estimated | {' | '.join(map(str.upper, TYPES))} |\n|---|{'--:|' * len(TYPES)}")
    for label, product in SHAPES.items():
        cells = []
        for name, estimated in estimates(card, *product).items():
            allow(tf32=name == "tf32")
            call = name in card.tflops and kernel(*product, name)
            cells.append(f"{measured_seconds(call) * 1e6:,.1f} / {estimated * 1e6:,.1f}" if call else "")
        print(f"| {label} | {' | '.join(cells)} |", flush=True)


def print_errors():
    ways = {"TF32": ("fp32", False), "FP16, FP32 accumulator": ("fp16", False), "FP16 accumulator": ("fp16", True)}
    print(f"\n| Relative L2: measured / emulated | {' | '.join(ways)} |\n|---|{'--:|' * len(ways)}")
    for depth in (256, 768, 3072, 8192):
        model = Probe("MatMul", 1, (512, depth), (depth, depth)).model()
        emulator, normal = (
            Emulator(model, KERNELS["tensorrt"]),
            np.random.default_rng(1).standard_normal((512, depth), "f"),
        )
        x, w = torch.tensor(normal, device="cuda"), torch.tensor(model.constants["w0"], device="cuda")
        exact, cells = (x.double() @ w.double()).cpu().numpy(), []
        for name, narrow in ways.values():
            allow(tf32=True, fp16_accumulator=narrow)
            assignment = everything_in(model, name).with_wide(model.can_widen & (name == "fp16" and not narrow))
            results = (
                (x.to(TYPES[name]) @ w.to(TYPES[name])).cpu().numpy(),
                emulator.run(assignment, {"t0": normal})["t1"],
            )
            cells.append(" / ".join(f"{relative_l2(exact, result.astype(float)):.2g}" for result in results))
        print(f"| Depth {depth:,} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    torch.backends.cudnn.benchmark = True
    print(device := torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
    if card := card_in(device):
        print_times(card)
    print_errors()
