"""A manifest or a study never makes mpsearch load native code."""

import hashlib
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

import mpsearch
from tests.graphs import normal, parse, save

SOURCE = """#include <stdio.h>
__attribute__((constructor)) static void loaded(void) { fclose(fopen("%s", "w")); }
void *RegisterCustomOps(void *options, const void *api) { return 0; }
"""
SEARCH = "optimize", "model.onnx", "--data=data.npz", "--backend=emulate", "--objective=fp16-share", "--trials=3"


def library(path):
    """Makes a library, and returns the file that appears when it is loaded."""
    Path(path).parent.mkdir(exist_ok=True)
    mark = Path(f"{path}.loaded").resolve()
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=SOURCE % mark, text=True, check=True)
    return mark


@pytest.fixture(autouse=True)
def model(in_temporary_folder):
    text = "g (float[4,16] x) => (float[4,16] y) { p = MatMul(x, w) [last] y = LogSoftmax(p) }"
    save(parse(text, w=normal(16, 16) / 4))
    np.savez("data.npz", x=normal(2, 4, 16))


def test_a_plugin_is_recorded_by_name_and_hash_and_loaded_only_when_it_is_named(cli, rtx):
    loaded = library("lib/plugin.so")
    cli(*SEARCH, "--plugins=lib/plugin.so", "--fp32=last", "--out=out")
    digest = hashlib.sha256(Path("lib/plugin.so").read_bytes()).hexdigest()
    build = json.loads(Path("out/manifest.json").read_text())["build"]
    assert build["plugins"] == ["plugin.so"]
    assert build["libraries"] == [{"kind": "plugins", "name": "plugin.so", "sha256": digest}]
    beside = library("./plugin.so")
    commands = [
        ("build", "out/manifest.json", "model.onnx", "-o", "model.engine"),
        ("select", "out", "--build-check"),
        ("export", "out/manifest.json", "--format=trtexec-weak", "--onnx=model.onnx"),
    ]
    for command in commands:
        assert "The search loaded plugin.so. To run that code, name it with --plugins" in cli(*command, status=2).stderr
        assert not loaded.exists()
        cli(*command, "--plugins=lib/plugin.so")
        loaded.unlink()
    assert "name it with --plugins" in cli("export", "out/manifest.json", "--format=trtexec", status=2).stderr
    assert digest[:12] in cli(*commands[1], "--plugins=plugin.so", status=2).stderr
    cli("select", "out", "--no-build-check")
    cli("verify", "out/manifest.json", "model.onnx", "--data=data.npz", "--backend=emulate")
    assert not beside.exists() and not loaded.exists()
    assert "may not hold with other code" in cli(*commands[0], "--plugins=plugin.so").stderr and beside.exists()


def test_a_path_in_an_earlier_or_edited_manifest_is_never_loaded(cli, rtx):
    loaded = library("lib/notes.txt")
    cli(*SEARCH, "--out=out")
    manifest = json.loads(Path("out/manifest.json").read_text())
    manifest["build"] |= {"plugins": [str(Path("lib/notes.txt").resolve())]}
    Path("edited.json").write_text(json.dumps(manifest))
    with pytest.raises(mpsearch.InputError, match="name it with --plugins"):
        mpsearch.build("edited.json", "model.onnx", "model.engine")
    cli(*SEARCH, "--from-manifest=edited.json", "--build-check", "--out=again")
    cli("debug", "model.onnx", "--manifest=edited.json", "--data=data.npz", "--backend=emulate")
    assert not loaded.exists()


def test_custom_operators_must_be_named_again(cli):
    library("lib/operators.so")
    cli(*SEARCH, "--custom-ops=lib/operators.so", "--out=out")
    for command in (
        ("verify", "out/manifest.json", "model.onnx", "--data=data.npz", "--backend=emulate"),
        ("select", "out", "--validate-data=data.npz"),
        (*SEARCH, "--from-manifest=out/manifest.json"),
    ):
        assert "name it with --custom-ops" in cli(*command, status=2).stderr
        cli(*command, "--custom-ops=lib/operators.so")
