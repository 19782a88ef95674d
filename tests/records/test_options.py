import shlex
from pathlib import Path

import pytest
import typer.main

from mpsearch.cli.definition import read_definition
from mpsearch.cli.flags import gather_with_model
from mpsearch.cli.main import app
from mpsearch.records.errors import InputError
from mpsearch.records.options import Options, make_options
from mpsearch.store.command import optimize_command
from tests.processes import ROOT

DEFINITION = """model = "m.onnx"
data = ["a", "feed.py:make"]
min-similarity = 0.9
metric = "score.py:f"
no-tf32 = true
devices = [0, 1]
[shapes]
"x:0" = [1, 2]
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_definition_holds_paths_relative_to_itself_and_flags_win(tmp_path, encoding):
    path = tmp_path / "study.toml"
    path.write_text(DEFINITION, encoding, newline="\r\n")
    model, options = gather_with_model(None, {"config": path, "min_similarity": 0.8, "seed": None})
    assert (model, options.metric) == (tmp_path / "m.onnx", f"{tmp_path}/score.py:f")
    assert options.data == (f"{tmp_path}/a", f"{tmp_path}/feed.py:make")
    assert (options.min_similarity, options.tf32, options.devices, options.shapes) == (
        0.8,
        False,
        (0, 1),
        ("x:0:[1, 2]",),
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("target_qsp = 1", "unknown key 'target_qsp'. Did you mean 'target_qps'"),
        ("trials = 0", "trials: input should be greater"),
        ("trials = true", "trials: .*number"),
        ("min_similarity = nan", "min_similarity"),
        ("backend = tensorrt", "not valid TOML"),
        ("target_qps = 1\nobjective = 'fp16-share'", "--target-qps needs --objective qps"),
    ],
)
def test_bad_definitions(text, message):
    Path("study.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_definition(Path("study.toml"))


def test_the_committed_definitions_are_valid():
    paths = list((ROOT / "studies").glob("*.toml"))
    assert paths and all(read_definition(path)[0].name == "model.onnx" for path in paths)


def test_every_option_has_a_flag_and_the_printed_command_sets_it_again():
    command = typer.main.get_command(app).commands["optimize"]
    assert {parameter.name for parameter in command.params} == {*Options.model_fields, "model", "config", "as_json"}
    settings = {
        "data": ["a b"],
        "tf32": False,
        "simplify": True,
        "devices": [1, 2],
        "output_floor": {"y": 0.5},
        "seed": 3,
    }
    words = shlex.split(optimize_command(Path("m.onnx"), make_options(settings)))
    given = command.make_context("optimize", words[2:]).params
    model, _ = given.pop("model"), given.pop("as_json")
    assert gather_with_model(model, given)[1].model_dump() == make_options(settings).model_dump()
