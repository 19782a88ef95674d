"""Detectors with NonMaxSuppression in their graph."""

import numpy as np
import pytest

import mpsearch
from mpsearch.observe.reference import make_reference, open_cpu
from mpsearch.records.options import Options
from mpsearch.records.signature import CaseInput
from mpsearch.similarity.comparer import Comparer
from mpsearch.system.progress import Progress
from tests.graphs import load, normal, parse, save

SHARE = {"backend": "emulate", "objective": "fp16-share", "trials": 3, "out": "out"}
HEADS = """h0 = MatMul(x, w)  h = Relu(h0)
    reach = MatMul(h, to_sides)  sides = Softplus(reach)  corners = Mul(sides, signs)
    ["decode"] b = Add(corners, centres)
    logits = MatMul(h, to_classes)  low = Sub(logits, three)  by_class = Sigmoid(low)
    s = ReduceMax<keepdims = 0>(by_class, one)  label = ArgMax<axis = 1, keepdims = 0>(by_class)"""
NMS = """b3 = Unsqueeze({boxes}, zero)  s3 = Unsqueeze({scores}, both)
    kept = NonMaxSuppression(b3, s3, most, overlap, least)  k = Gather<axis = 1>(kept, third)"""
PLAIN, GATHERED = NMS.format(boxes="b", scores="s"), "boxes = Gather(b, k)  scores = Gather(s, k)"
BOTH = "float[n, 4] boxes, float[n] scores"
ENDINGS = {
    "boxes and scores": (BOTH, f"{PLAIN} {GATHERED}"),
    "the indices alone": ("int64[n, 3] kept", PLAIN),
    "class offsets": (
        f"{BOTH}, int64[n] labels",
        f"""c = Cast<to = 1>(label)  c2 = Unsqueeze(c, one)  ["offset"] far = Mul(c2, apart)
        ["move"] moved = Add(b, far)
        {NMS.format(boxes="moved", scores="s")} {GATHERED} labels = Gather(label, k)""",
    ),
    "a filter and a top k first": (
        BOTH,
        f"""top, places = TopK(s, most)  high = Greater(top, least)  at = Compress<axis = 0>(places, high)
        fb = Gather(b, at)  fs = Compress<axis = 0>(top, high)  {NMS.format(boxes="fb", scores="fs")}
        boxes = Gather(fb, k)  scores = Gather(fs, k)""",
    ),
    "padded, with a count": (
        "float[1, 100, 5] rows, int64[1] count",
        f"""{PLAIN} {GATHERED} s2 = Unsqueeze(scores, one)  r = Concat<axis = 1>(boxes, s2)  count = Shape(k)
        longer = Concat<axis = 0>(r, nothing)  cut = Slice(longer, zero, most)  rows = Unsqueeze(cut, zero)""",
    ),
    "inside an If": (
        BOTH,
        f"""n = Size(s)  any = Greater(n, third)
        chosen = If(any) <then_branch = t () => (int64[n] k) {{ {PLAIN} }},
            else_branch = e () => (int64[n] none) {{ none = Identity(zero) }}>
        boxes = Gather(b, chosen)  scores = Gather(s, chosen)""",
    ),
    "a second stage": ("float[n, 4] refined", f"{PLAIN} crops = Gather(h, k)  refined = MatMul(crops, to_sides)"),
}


def detector(ending):
    """144 anchors on a grid, with 3 classes."""
    outputs, body = ENDINGS[ending]
    table = {"w": normal(32, 32) / 4, "to_sides": normal(32, 4, seed=1) / 8, "to_classes": normal(32, 3, seed=2) / 5}
    table |= {"centres": np.tile(4 * np.mgrid[:12, :12].reshape(2, -1).T, 2), "signs": [-8, -8, 8, 8], "three": 3}
    table |= {"overlap": [0.45], "least": [0.25], "apart": 4096, "nothing": np.zeros((100, 5))}
    table = {name: np.asarray(values, np.float32) for name, values in table.items()}
    table |= {
        name: np.array(x) for name, x in {"zero": [0], "one": [1], "both": [0, 1], "most": [100], "third": 2}.items()
    }
    text = f"g (float[144, 32] x) => ({outputs}) {{ {HEADS} {body} }}"
    return parse(text, **{name: values for name, values in table.items() if name in text})


def images(count, start=0):
    return [{"x": normal(144, 32, seed=seed)} for seed in range(start, start + count)]


@pytest.mark.parametrize("ending", list(ENDINGS)[:-1])
def test_boxes_near_a_threshold_cost_no_fp16(ending):
    model = save(detector(ending))
    manifest = mpsearch.optimize(model, data=images(8), **SHARE).manifest
    assert manifest.result.fp16_mac_share == 1 and manifest.result.tf32
    assert mpsearch.verify(manifest, model, data=images(150, 100), backend="emulate").status != "failed"
    held = {layer.name for layer in manifest.layers if "by their class" in (layer.reason or "")}
    assert ({"offset", "move"} <= held) == (ending == "class offsets") and "decode" not in held


@pytest.mark.parametrize(
    ("ending", "settings"),
    [("a second stage", {}), ("boxes and scores", {"metric": "l2"}), ("boxes and scores", {"min_similarity": 0.999})],
)
def test_all_that_feeds_an_nms_stays_fp32_where_no_box_may_come_or_go(ending, settings):
    manifest = mpsearch.optimize(save(detector(ending)), data=images(8), **SHARE, **settings).manifest
    assert manifest.layers[0].precision == "fp32" and "NonMaxSuppression" in manifest.layers[0].reason


def test_a_task_may_get_other_boxes_than_fp32_has():
    def mean_score(outputs, samples):
        return float(np.mean([item["scores"].max() for item in outputs]))

    result = mpsearch.optimize(save(detector("boxes and scores")), data=images(80), task=mean_score, **SHARE)
    assert result.manifest.result.fp16_mac_share == 1 and not result.missed


@pytest.mark.parametrize(
    ("rows", "passes"),
    [(rows, True) for rows in ([0, 1, 2], [1, 0, 2], [0, 1], [0, 1, 2, 3], [0, 1, 3])]
    + [(rows, False) for rows in ([0, 2], [0, 2, 3], [0, 1, 2, 4], [0, 1, 4], [0, 1, 1], [])],
)
def test_only_a_box_near_the_threshold_may_come_or_go(rows, passes):
    text = """g (float[5, 5] x) => (float[n, 5] y) {
        found = MatMul(x, identity)  b, s = Split<axis = 1>(found, sizes)
        b3 = Unsqueeze(b, zero)  s3 = Reshape(s, flat)  kept = NonMaxSuppression(b3, s3, most, overlap, least)
        k = Gather<axis = 1>(kept, third)  y = Gather(found, k) }"""
    numbers = {"sizes": [4, 1], "zero": [0], "flat": [1, 1, 5], "most": [9], "third": 2}
    limits = {"overlap": np.float32([0.5]), "least": np.float32([0.25]), "identity": np.eye(5, dtype=np.float32)}
    model = load(parse(text, **limits, **{name: np.array(values) for name, values in numbers.items()}))
    boxes = np.float32([[20 * n, 0, 20 * n + 9, 9, score] for n, score in enumerate([0.9, 0.6, 0.251, 0.249, 0.2])])
    reference = make_reference(model, open_cpu(model, ()), [CaseInput("a", "sample", {"x": boxes})], Progress())
    row = reference.compare(Comparer(["y"], Options()), reference.samples[0], {"y": boxes[rows]})
    assert row["y"].similarity == 1 if passes else row["y"].similarity < 0.8
