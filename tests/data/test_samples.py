import base64
import io
import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from mpsearch.data.samples import load_samples
from mpsearch.data.sources import write_npz
from mpsearch.model.inputs import input_specs
from mpsearch.records.errors import InputError
from mpsearch.records.options import make_options
from mpsearch.records.signature import InputSpec
from tests.graphs import load, normal, parse

FLOAT, INT = np.dtype("float32"), np.dtype("int64")
IMAGE = [InputSpec("x", FLOAT, (1, 3, 4, 5))]
TEXT = [InputSpec("ids:0", INT, ("batch", "tokens")), InputSpec("mask", INT, ("batch", "tokens"))]
IMAGES = normal(2, 1, 3, 4, 5)


def read(specs, data=(), **options):
    return load_samples(specs, make_options({"data": data} | options))


def npy(array):
    content = io.BytesIO()
    np.save(content, array)
    return content.getvalue()


def write_untidy_folder():
    folder = Path("my données 样本")
    folder.mkdir()
    write_npz(folder / "2.NPZ", {"x": IMAGES[0]})
    (folder / "10.npy").write_bytes(npy(IMAGES[1]))
    for name in ("README.txt", "._2.npz", "labels.json"):
        (folder / name).write_text("{}")
    return folder


def write_test_data_sets():
    for index, image in enumerate(IMAGES):
        Path(f"sets/test_data_set_{index}").mkdir(parents=True)
        for name, array in (("input_0.pb", image), ("output_0.pb", -image)):
            onnx.save_tensor(onnx.numpy_helper.from_array(array), f"sets/test_data_set_{index}/{name}")
    return "sets"


def write_polygraphy():
    feeds = [{"x": {"array": base64.b64encode(npy(image)).decode(), "polygraphy_class": "ndarray"}} for image in IMAGES]
    Path("inputs.json").write_text(json.dumps(feeds), encoding="utf-8-sig")
    return "inputs.json"


def write_function():
    np.save("images.npy", IMAGES)
    Path("feed.py").write_text("import numpy\ndef images():\n  for x in numpy.load('images.npy'): yield {'x': x}")
    return "feed.py:images"


def reused_buffer():
    feed = {"x": np.empty_like(IMAGES[0])}
    for image in IMAGES:
        feed["x"][...] = image
        yield feed


def npz(*unnamed, **named):
    np.savez("s.npz", *unnamed, **named)
    return "s.npz"


FORMS = {
    "stacked": lambda: npz(x=IMAGES),
    "float64": lambda: npz(x=IMAGES.astype(float)),
    "big-endian, Fortran order": lambda: npz(x=np.asfortranarray(IMAGES.astype(">f4"))),
    "arr_0": lambda: npz(IMAGES),
    "extra keys, one pickled": lambda: npz(x=IMAGES, label=[1, 2], meta=np.array([{}], object)),
    "larger batch": lambda: npz(x=IMAGES[:, 0]),
    "no batch axis": lambda: [{"x": image[0]} for image in IMAGES],
    "untidy folder": write_untidy_folder,
    "ONNX test data": write_test_data_sets,
    "Polygraphy": write_polygraphy,
    "function": write_function,
    "generator": reused_buffer,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_samples(form):
    samples = read(IMAGE, FORMS[form]())
    np.testing.assert_array_equal([sample["x"] for sample in seen(samples)], IMAGES, strict=True)
    assert samples.identity == read(IMAGE, [{"x": image} for image in IMAGES]).identity


def test_a_last_short_batch_is_filled_and_said(caplog):
    samples = read([InputSpec("x", INT, (2, 1))], npz(x=np.int32([[1], [2], [3]])))
    assert [sample["x"].tolist() for sample in seen(samples)] == [[[1], [2]], [[3], [1]]]
    assert "last batch" in caplog.text


def test_stacked_scalars_stay_scalars():
    samples = read([InputSpec("flag", np.dtype(bool), ())], npz(flag=[1, 0]))
    assert [(sample["flag"].shape, sample["flag"].item()) for sample in seen(samples)] == [((), True), ((), False)]


@pytest.mark.parametrize(
    ("specs", "arrays", "message"),
    [
        (IMAGE, {"x": np.full((1, 3, 4, 5), 200, np.uint8)}, "uint8.*preprocessing"),
        (IMAGE, {"x": normal(1, 4, 5, 3)}, "NHWC"),
        ([InputSpec("x", FLOAT, ("n", "c", "h", "w"), channels=3)], {"x": normal(1, 4, 5, 3)}, "NHWC"),
        (IMAGE, {"x": IMAGES.astype(float) * 1e300}, "float32 cannot"),
        (IMAGE, {"x": normal(1, 3, 4, 6)}, "1x3x4x6, and the model takes 1x3x4x5"),
        (IMAGE, {"x": np.array([{}], object)}, "pickled"),
        (IMAGE, {"xx": IMAGES}, "no array for the input 'x'.*Did you mean 'xx'"),
        (TEXT, {"ids:0": [[1.5]], "mask": [[1]]}, "holds 1.5"),
        (TEXT, {"ids:0": [[1, 2]], "mask": [[1]]}, "'tokens' is 2 in 'ids:0' and 1 in 'mask'"),
        (TEXT, {"ids:0": np.ones((3, 1, 2)), "mask": np.ones((2, 1, 2))}, "same number"),
    ],
)
def test_ambiguous_or_lossy_samples_name_the_cause(specs, arrays, message):
    with pytest.raises(InputError, match=message):
        read(specs, npz(**arrays))


def test_unreadable_files():
    Path("empty").mkdir()
    Path("cut.npz").write_bytes(Path(npz(x=IMAGES)).read_bytes()[:200])
    with Path("huge.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (2**20, 2**20)})
    for path, message in {
        "empty": "no samples",
        "gone": "Cannot find",
        "cut.npz": "Cannot read",
        "huge.npy": "limit",
    }.items():
        with pytest.raises(InputError, match=message):
            read(IMAGE, path)


def sentences(*lengths):
    return [{"ids:0": np.arange(length)[None], "mask": np.ones((1, length))} for length in lengths]


def test_shapes_default_to_the_samples():
    shapes = read(TEXT, sentences(9, 3, 5)).shapes["mask"]
    assert (shapes.min, shapes.opt, shapes.max) == ((1, 3), (1, 5), (1, 9))


@pytest.mark.parametrize("text", ["ids:0:2x7", "ids:0:[2, 7]", "'ids:0':2x7,mask:2x7", "mask:[2,7] ids:0:[2,7]"])
def test_shape_syntaxes_and_shared_symbols(text):
    samples = read(TEXT, sentences(3), shapes=text)
    assert samples.shapes["mask"].opt == samples.shapes["ids:0"].max == (2, 7)
    assert samples.timing["ids:0"].tolist() == [[0, 1, 2, 0, 1, 2, 0]] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": "mask:1x4", "min_shapes": "mask:1x5"}, "min <= opt <= max"),
        ({"shapes": "mask:1x2", "max_shapes": "mask:1x2"}, "a sample is 1x3"),
        ({"shapes": "mask:1x4,ids:0:1x5"}, "one size"),
        ({"shapes": "masks:1x4"}, "Did you mean 'mask'"),
        ({"shapes": "mask:4"}, "the model takes batchxtokens"),
        ({"shapes": "mask:-1x4"}, "whole numbers"),
        ({"shapes": "mask=1x4"}, "cannot read"),
        ({"shapes": "mask:99999x99999"}, "limit"),
    ],
)
def test_bad_shapes(options, message):
    with pytest.raises(InputError, match=message):
        read(TEXT, sentences(3), **options)


def seen(samples):
    return [item.sample for item in samples.seen]


def test_random_inputs_are_valid_and_seeded(caplog):
    text = """g (int64[batch,seq] ids, int64[batch,seq] attention_mask, float[batch,c,h,w] image, float[2] gain)
        => (float[] e, float[] f) { flat = Flatten(ids) e = Gather(table, flat) f = Conv(image, kernel) }"""
    specs = input_specs(load(parse(text, table=normal(11, 4), kernel=normal(2, 5, 1, 1))))
    samples = read(specs, input_range="gain:[2,3]")
    last = seen(samples)[-1]
    assert (last["ids"].shape, last["image"].shape) == ((1, 128), (1, 5, 224, 224))
    assert set(last["ids"].ravel()) == set(range(11))
    assert last["attention_mask"].tolist() == [[1] * 72 + [0] * 56]
    assert ((last["gain"] >= 2) & (last["gain"] <= 3)).all()
    assert samples.identity.source == "random" and "Real data is needed" in caplog.text
    assert read(specs).identity == read(specs).identity != read(specs, seed=1).identity
