"""An attention mask stays in FP16 where a row that is all padding allows it."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import mpsearch
from mpsearch.mend.clamping import with_room
from mpsearch.model.load import load_model
from mpsearch.observe.reference import Peak
from mpsearch.search.localization.sensitivity import Sensitivity
from tests.graphs import normal, parse, run_reference, save

ATTENTION = """g (int64[b,t] ids, int64[b,t] mask{more}) => (float[b,t,8] y)
    <float one = {{1}}, float low = {{-3e38}}, int64[1] queries = {{1}}> {{
    e = Gather(table, ids) n = Neg(e) k = Transpose<perm = [0, 2, 1]>(n) s = MatMul(e, k)
    m = Cast<to = 1>(mask) u = Unsqueeze(m, queries) hidden = Sub(one, u) bias = Mul(hidden, low)
    [masked] a = Add(s, bias) p = Softmax(a) c = MatMul(p, e) y = {ending} }}"""
IDS = [np.random.default_rng(seed).integers(1, 50, (2, 12)) for seed in range(3)]


def search(table, **options):
    model = save(parse(ATTENTION.format(more="", ending="Identity(c)"), table=table))
    data = [{"ids": ids, "mask": np.ones_like(ids)} for ids in IDS]
    np.savez("sample.npz", **data[0])
    return mpsearch.optimize(
        model, data=data, backend="emulate", objective="fp16-share", trials=4, out="out", **options
    )


def with_scores_near(score):
    """The pad token's own scores are 0. The signs change no score, and keep a common offset out of the output."""
    signs = np.float32([1, -1] * 4)
    return np.vstack([np.zeros((1, 8), "f"), np.float32(-score / 8) ** 0.5 + normal(49, 8) / 20]) * signs


def precision_of_mask(result):
    return next(layer.precision for layer in result.manifest.layers if layer.name == "masked")


def with_no_token_visible(path):
    return run_reference(onnx.load(path), {"ids": IDS[0], "mask": 0 * IDS[0]})["y"]


def test_a_mask_that_overflows_with_its_scores_is_clamped_with_room(cli, built):
    result = search(table := with_scores_near(-32), build_check=True)
    manifest = result.manifest
    assert (manifest.build.clamp_to, manifest.format_version, manifest.result.built) == (49152, 2, built)
    assert manifest.result.fp16_share == 1 and not result.missed
    means = np.broadcast_to(table[IDS[0]].mean(1, keepdims=True), (2, 12, 8))
    np.testing.assert_allclose(with_no_token_visible("out/mixed.onnx"), means, rtol=0.01)

    mixed = Path("out/mixed.onnx").read_bytes()
    assert mpsearch.apply("out/manifest.json", "model.onnx", "applied.onnx").read_bytes() == mixed
    assert "Clamped to 49152" in cli("select", "out").stdout and Path("out/mixed.onnx").read_bytes() == mixed
    arguments = "model.onnx", "--data=sample.npz", "--backend=emulate"
    cli("verify", "out/manifest.json", *arguments)

    manifest.model_copy(update={"build": manifest.build.model_copy(update={"clamp_to": None})}).save("plain.json")
    assert np.isnan(with_no_token_visible(mpsearch.apply("plain.json", "model.onnx", "plain.onnx"))).all()
    assert "with a masked row that keeps its words is 0" in cli("verify", "plain.json", *arguments, status=3).stdout


def test_a_manifest_that_clamps_nothing_stays_version_1():
    trials = len(search(with_scores_near(-32)).trials)
    assert len(search(with_scores_near(-32)).trials) == trials
    manifest = mpsearch.select("out", trial=0).manifest
    assert (manifest.build.clamp_to, manifest.format_version) == (None, 1)


def test_a_mask_that_needs_no_room_gets_none():
    result = search(with_scores_near(-4))
    assert (result.manifest.build.clamp_to, result.manifest.format_version) == (None, 1)
    assert precision_of_mask(result) == "fp16" and np.isfinite(with_no_token_visible("out/mixed.onnx")).all()


def test_a_mask_stays_fp32_where_room_is_not_enough():
    result = search(np.vstack([np.zeros((1, 8), "f"), np.full((49, 8), 48, "f")]))
    assert precision_of_mask(result) == "fp32" and result.manifest.build.clamp_to is None
    np.testing.assert_allclose(with_no_token_visible("out/mixed.onnx"), 48, rtol=0.01)


def test_a_mask_is_not_blamed_for_the_rounding_of_its_scores():
    """Two attentions share the mask. Only the second has large scores, which FP16 rounds to quarters."""
    ending = "Identity(c) big = Add(s, lift) [lifted] a2 = Add(big, bias) p2 = Softmax(a2) z = MatMul(p2, e)"
    text = ATTENTION.format(more="", ending=ending).replace("8] y)", "8] y, float[b,t,8] z)")
    model = save(parse(text, table=normal(50, 8) / 2, lift=np.float32(300)))
    data = [{"ids": ids, "mask": np.ones_like(ids)} for ids in IDS]
    result = mpsearch.optimize(model, data=data, backend="emulate", objective="fp16-share")
    lifted = next(layer for layer in result.manifest.layers if layer.name == "lifted")
    assert precision_of_mask(result) == "fp16" and lifted.precision == "fp32" and lifted.reason.startswith("rounding")


CAUSAL = ATTENTION.replace("hidden = Sub(one, u)", "seen = Mul(u, earlier) hidden = Sub(one, seen)")


def search_causal(score, **options):
    """With padding on the left, the first queries see no token. The pad token has scores like any other."""
    table = np.float32(score / 8) ** 0.5 + normal(50, 8) / 5
    text = CAUSAL.format(more="", ending="Add(c, e)").replace("n = Neg(e)", "n = Identity(e)")
    model = save(parse(text, table=table, earlier=np.tri(12, dtype="f")))
    data = [{"ids": ids, "mask": np.ones_like(ids)} for ids in IDS]
    return table, mpsearch.optimize(model, data=data, backend="emulate", objective="fp16-share", out="out", **options)


def test_the_headroom_test_of_a_mask_meets_queries_that_see_no_token():
    """An FP16 mask passes these samples, and gives NaN on any whose scores are below -16."""
    assert precision_of_mask(search_causal(20)[1]) == "fp32"


def test_causal_attention_is_fp16_once_the_queries_that_see_no_token_are_not_read():
    table, result = search_causal(20, metric="unpadded")
    assert precision_of_mask(result) == "fp16" and result.manifest.build.clamp_to == 49152
    sample = {"ids": IDS[0], "mask": (np.arange(12) >= [[0], [11]]).astype(np.int64)}
    actual = run_reference(onnx.load("out/mixed.onnx"), sample)["y"]
    assert np.isfinite(actual).all()
    np.testing.assert_allclose(actual[1, 11], 2 * table[IDS[0][1, 11]], rtol=0.002)


def test_a_probe_does_not_cut_a_mask_off_from_its_clamp(monkeypatch):
    """A later fault starts a bisection, in which an FP32 mask would give its FP16 reader an infinity."""
    noises, observe = [], Sensitivity.observe
    monkeypatch.setattr(Sensitivity, "observe", lambda *given: (noises.append(given[2]), observe(*given)))
    ending = "Add(c, e) [up] raised = Add(y, offset) [down] z = Sub(raised, offset)"
    text = CAUSAL.format(more="", ending=ending).replace("8] y)", "8] z)")
    model = save(parse(text, table=normal(50, 8), earlier=np.tri(12, dtype="f"), offset=np.float32(200)))
    data = [{"ids": ids, "mask": (np.arange(12) >= [[0], [4]]).astype(np.int64)} for ids in IDS]
    result = mpsearch.optimize(model, data=data, backend="emulate", objective="fp16-share", metric="unpadded", trials=3)
    assert precision_of_mask(result) == "fp16" and len(noises) > 8 and max(noises) < 0.01


@pytest.mark.parametrize(("score", "has_room"), [(8000, True), (8400, False)])
def test_the_scores_beside_a_mask_keep_their_headroom(score, has_room):
    model = load_model(save(parse(ATTENTION.format(more="", ending="Identity(c)"), table=normal(50, 8))))
    peaks = {name: Peak(top, 0, top) for name, top in {"hidden": 1, "s": score}.items()}
    reference, comparer = SimpleNamespace(peaks=peaks), SimpleNamespace(skips_padding=True)
    spared = with_room(replace(model, clamp_to=49152), reference, comparer, headroom=2)
    assert spared == {"low", "bias", *["a"] * has_room}


def test_the_room_outlasts_rescaling():
    ending = "Mul(c, gain) [square] q = Mul(y, y) z = Sqrt(q)"
    text = ATTENTION.format(more="", ending=ending).replace("8] y)", "8] z)")
    model = save(parse(text, table=with_scores_near(-32), gain=np.float32(1000)))
    data = [{"ids": ids, "mask": np.ones_like(ids)} for ids in IDS]
    result = mpsearch.optimize(model, data=data, backend="emulate", objective="fp16-share", rescale=True, out="out")
    assert result.manifest.exponents and result.manifest.build.clamp_to and precision_of_mask(result) == "fp16"
    applied = mpsearch.apply("out/manifest.json", model, "applied.onnx")
    assert applied.read_bytes() == Path("out/mixed.onnx").read_bytes()


@pytest.mark.parametrize(
    ("more", "ending", "precision"), [("", "Identity(c)", "fp16"), (", float[b,1,8] user", "Add(c, user)", "fp32")]
)
def test_an_empty_row_of_a_batch_must_be_right_unless_it_is_only_text(more, ending, precision):
    """FP32's mask swallows every score, and FP16's only the small ones, so they attend to an empty row differently."""
    text = ATTENTION.replace("e = Gather(table, ids)", "w = Gather(table, ids) e = Add(w, places)")
    places = np.zeros((12, 8), "f")
    places[::2, 0] = 6
    model = save(parse(text.format(more=more, ending=ending), table=normal(50, 8) / 20, places=places))
    data = [{"ids": ids, "mask": np.ones_like(ids)} | ({"user": normal(2, 1, 8)} if more else {}) for ids in IDS]
    assert (
        precision_of_mask(mpsearch.optimize(model, data=data, backend="emulate", objective="fp16-share")) == precision
    )


@pytest.mark.parametrize("value", [0, -1, 70000, "49152"])
def test_a_clamp_that_fp16_cannot_hold_is_refused(value):
    content = json.loads((Path(__file__).parents[1] / "fixtures/v1/manifest.json").read_text())
    content["build"]["clamp_to"] = value
    Path("edited.json").write_text(json.dumps(content))
    with pytest.raises(mpsearch.InputError, match="clamp_to"):
        mpsearch.Manifest.load("edited.json")
