import shlex
from pathlib import Path

import numpy as np
import pytest

import mpsearch
from mpsearch.backends.isolation.runtime import RuntimeSettings
from mpsearch.backends.tensorrt.parser import TensorRtParser
from mpsearch.report import trtexec
from tests.graphs import normal, parse, save

MODEL = """g (float[12] x, int64[2] shape, int64[1] row, int64 count) => (float[a,b] y, float[c] z) {
    r = Reshape(x, shape) [first] g = Gemm(r, w, bias) [second] h = Gemm(g, w, bias) [soft] s = LogSoftmax(h)
    p = Gather(w, row) y = Add(s, p) e = Unsqueeze(count, zero) z = Tile(x, e) }"""


@pytest.fixture
def manifest():
    path = save(parse(MODEL, w=normal(4, 4), bias=normal(4), zero=np.int64([0])))
    data = [{"x": normal(12), "shape": np.int64([3, 4]), "row": np.int64([n]), "count": np.array(n)} for n in (1, 2)]
    settings = {"objective": "fp16-share", "fp32": ["second", "soft"], "optimization_level": 2}
    return mpsearch.optimize(path, data=data, backend="emulate", trials=3, out="out", **settings).manifest


def with_build(manifest, **settings):
    return manifest.model_copy(update={"build": manifest.build.model_copy(update=settings)})


def test_shape_tensors_get_their_values(manifest, rtx):
    _builder, network, _parser = TensorRtParser(RuntimeSettings(manifest.build)).parse(Path("model.onnx"), 0)
    inputs = map(network.get_input, range(network.num_inputs))
    assert manifest.build.shape_inputs == tuple(item.name for item in inputs if item.is_shape_tensor)
    words = trtexec.strongly_typed(manifest, "mixed.onnx").words
    assert {"--minShapes=shape:3x4,count:1", "--maxShapes=shape:3x4,count:2"} <= set(words)
    assert "does not say" in trtexec.strongly_typed(with_build(manifest, shape_inputs=None), "m").cautions[0]


def test_every_layer_of_an_expanded_node_is_pinned_or_named(manifest, rtx, cli):
    done = cli("export", "out/manifest.json", "--format=trtexec-weak")
    flags = dict(word.partition("=")[::2] for word in shlex.split(done.stdout))
    pinned = [entry.removesuffix(":fp32") for entry in flags["--layerPrecisions"].split(",")]
    assert [name.partition("_")[0] for name in pinned if name.startswith("s")] == ["second", "second", "soft", "soft"]
    assert "named as TensorRT" in done.stderr and "--builderOptimizationLevel needs trtexec 8.6" in done.stderr
    missing = cli("export", "out/manifest.json", "--format=trtexec-weak", "--onnx=elsewhere.onnx", status=3)
    assert "may expand second, soft" in missing.stderr


def test_plugin_libraries_get_the_flag_that_loads_them(manifest):
    Path("old.so").write_bytes(b"\x7fELF\0initLibNvInferPlugins\0")
    Path("new.so").write_bytes(b"\x7fELF\0getCreators\0")
    plugins = list(map(Path, ("old.so", "new.so", "gone.so")))
    strong = trtexec.strongly_typed(manifest, "m", plugins)
    assert strong.words[-3:] == ["--staticPlugins=old.so", "--dynamicPlugins=new.so", "--staticPlugins=gone.so"]
    assert "gone.so cannot be read" in strong.cautions[0]
    assert trtexec.weakly_typed(manifest, "m", plugins).words[-3:-1] == ["--plugins=old.so", "--dynamicPlugins=new.so"]
