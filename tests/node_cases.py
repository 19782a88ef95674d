"""ONNX's own node tests as a check of the rewrite and the emulator."""

import tempfile
import warnings
import zlib
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from mpsearch.backends.choice import RTX_RUNTIME
from mpsearch.backends.cpu import PlainSession, as_array
from mpsearch.backends.emulator import Emulator
from mpsearch.backends.isolation import Child, ChildSpec
from mpsearch.backends.refusals import refused_nodes
from mpsearch.backends.runtime import MODEL_FILE, RuntimeSettings
from mpsearch.model.kinds import RANDOM
from mpsearch.model.load import load_model
from mpsearch.model.protos import all_nodes, clone
from mpsearch.model.rewrite import write_mixed
from mpsearch.records.assignment import Assignment
from mpsearch.records.errors import CandidateError
from mpsearch.records.manifest import BuildSettings
from tests.graphs import rewritten


def cases_with_fp32_inputs():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    return [case for case in cases if any(i.type.tensor_type.elem_type == 1 for i in case.model.graph.input)]


def run_directly(proto, feeds):
    proto = clone(proto)
    proto.ir_version = min(proto.ir_version, 10)
    for node in all_nodes(proto.graph.node):
        node.name = ""  # ONNX Runtime refuses duplicates
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(
        proto.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
    )
    return dict(
        zip((output.name for output in session.get_outputs()), map(as_array, session.run(None, feeds)), strict=True)
    )


def check_rewrites(proto, feeds, expected, seed):
    """All-FP16 and a random assignment are valid and run under emulation, and all-FP32 changes nothing."""
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(proto, Path(folder, "model.onnx"))
        model = load_model(Path(folder, "model.onnx"))
    emulator = Emulator(model)
    mixed = Assignment.of(model.flexible & (np.random.default_rng(seed).random(len(model.nodes)) < 0.5))
    for assignment in (model.all_fp16(), mixed):
        graph = rewritten(model, assignment).graph
        assert [*graph.input, *graph.output] == [*proto.graph.input, *proto.graph.output]
        assert emulator.run(assignment, feeds).keys() == expected.keys()
    random = any(node.op_type in RANDOM or node.op_type == "Dropout" for node in all_nodes(proto.graph.node))
    unchanged = run_directly(rewritten(model, model.all_fp32()), feeds)
    for actual in (unchanged, emulator.run(model.all_fp32(), feeds), PlainSession(model).run(feeds)):
        for name, want in expected.items():
            assert actual[name].shape == want.shape
            if not random and want.dtype.kind == "f":
                np.testing.assert_allclose(actual[name], want, rtol=1e-5, atol=1e-6)
            elif not random:
                np.testing.assert_array_equal(actual[name], want)
    return model, mixed


def with_constant_operands(case):
    """The case's model with every input but the first as a weight, which is how TensorRT wants most of them."""
    proto = clone(case.model)
    for info, value in list(zip(proto.graph.input, case.data_sets[0][0], strict=False))[1:]:
        if isinstance(value, np.ndarray | np.generic):
            proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), info.name))
            proto.graph.input.remove(info)
    return proto


def unknown_refusals(cases):
    """Prints each case that builds in FP32 but not with all unguarded nodes in FP16, and returns how many there are."""
    counts, spec = Counter(), ChildSpec(RTX_RUNTIME, RuntimeSettings(BuildSettings(shapes={})), time_limit=120)
    with tempfile.TemporaryDirectory() as name, closing(Child(spec)) as child:

        def complaint(model, fp16):
            write_mixed(model, Assignment.of(fp16), Path(name, MODEL_FILE))
            try:
                return child.request("runtime", "build", Path(name))
            except CandidateError as error:
                return str(error)

        for case in cases:
            for proto in (case.model, with_constant_operands(case)):
                onnx.save(proto, Path(name, "case.onnx"))
                model = load_model(Path(name, "case.onnx"))
                problem = complaint(model, model.flexible & ~model.mask(refused_nodes(model)))
                if not problem or not complaint(model, model.mask()):
                    counts["refused only in FP16" if problem else "built"] += 1
                    print(f"{case.name}: {problem[:300]}\n" if problem else "", end="", flush=True)
                    break
            else:
                counts["refused in FP32 too"] += 1
    print(dict(counts))
    return counts["refused only in FP16"]


def check_case(case):
    """False if ONNX Runtime does not run the case in FP32. Raises if mpsearch gets it wrong."""

    def plain(value):
        if isinstance(value, onnx.TensorProto):
            return onnx.numpy_helper.to_array(value)
        return np.asarray(value) if isinstance(value, np.generic | float | int) else value

    feeds = {info.name: plain(value) for info, value in zip(case.model.graph.input, case.data_sets[0][0], strict=False)}
    try:
        expected = run_directly(case.model, feeds)
    except Exception:
        return False
    check_rewrites(case.model, feeds, expected, zlib.crc32(case.name.encode()))
    return True
