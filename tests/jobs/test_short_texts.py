"""A winner holds on the shortest texts that a tokenizer makes, although the samples have none."""

import numpy as np
import pytest

import mpsearch
from tests.graphs import normal, parse, save, worst_error

START, END, WIDTH = 1, 2, 32
OFFSET = """g (int64[1,32] ids, int64[1,32] mask) => (float[1,32,8] y) <int64[1] last = {{2}}, float one = {{1}}> {{
    m = Cast<to = 1>(mask) used = Unsqueeze(m, last) padded = Sub(one, used) e = Gather(table, ids)
    ends = Gather(is_end, ids) found = ReduceSum(ends) count = ReduceSum(used) share = Div(found, count)
    s = Pow(share, power) t = Mul(s, {where}) o = Mul(t, size) [up] a = Add(e, o) {ending} }}"""
SUBTRACTED = "[down] d = Sub(a, o) y = MatMul(d, w)"
MULTIPLIED = "p = MatMul(a, w) q = MatMul(o, w) y = Sub(p, q)"
WARNING = "only the used positions are held to the floor"


def text(words, seed=0):
    ids = np.zeros((1, WIDTH), np.int64)
    ids[0, : words + 2] = START, *np.random.default_rng(seed).integers(3, 50, words), END
    return {"ids": ids, "mask": (ids > 0).astype(np.int64)}


def search(where, ending):
    """An offset swallows the embeddings where the end marker is a large share of the text, and is taken off again."""
    constants = {"is_end": (np.arange(50) == END).astype("f")[:, None], "power": np.float32(4)}
    constants |= {"table": normal(50, 8), "w": normal(8, 8), "size": np.full(8, 20_000, "f")}
    model = save(parse(OFFSET.format(where=where, ending=ending), **constants))
    data = [text(20 + seed, seed) for seed in range(4)]
    return mpsearch.optimize(model, data=data, backend="emulate", objective="fp16-share", out="out")


@pytest.mark.parametrize("where", ["used", "padded"])
def test_a_fault_that_only_a_very_short_text_shows_is_mended(where, tmp_path):
    result = search(where, SUBTRACTED)
    assert not result.missed and "with a text of 3 tokens" in result.verdict and WARNING not in result.verdict
    (tmp_path / "short").mkdir()
    for words in (0, 1):
        np.savez(tmp_path / "short" / f"{words}.npz", **text(words, seed=9))
    assert worst_error("model.onnx", "out/mixed.onnx", tmp_path / "short") < 0.002


def test_padded_positions_that_even_tf32_spoils_are_left_out_with_a_warning(cli):
    result = search("padded", MULTIPLIED)
    assert not result.missed and result.manifest.build.tf32 and result.manifest.result.fp16_share > 0.9
    assert sum(WARNING in item for item in result.manifest.result.warnings) == 1
    for name, sample in (("long", text(22)), ("short", text(0))):
        np.savez(f"{name}.npz", **sample)
    np.savez("other.npz", **text(21, seed=1))
    for job in (("verify", "out/manifest.json", "model.onnx"), ("debug", "model.onnx", "--manifest=out/manifest.json")):
        cli(*job, "--backend=emulate", "--data=long.npz", "--data=other.npz")
    cli("verify", "out/manifest.json", "model.onnx", "--backend=emulate", "--data=short.npz", status=3)


def test_used_positions_that_even_tf32_spoils_turn_it_off():
    result = search("used", MULTIPLIED)
    assert not result.missed and not result.manifest.build.tf32 and WARNING not in result.verdict
