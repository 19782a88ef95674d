"""What TensorRT-RTX compiles a model to, by the list of layers that its logger prints."""

import json
import re
import subprocess
import sys

from tests.processes import ROOT


def operand_types(*paths):
    """For each file: the types in which the engine reads the tensors and weights of each ONNX node's layer.

    It builds in a child, since TensorRT keeps the first logger of a process.
    """
    output = subprocess.check_output([sys.executable, ROOT / "tests/compiler.py", *paths], env={"PYTHONPATH": ROOT})
    found = []
    for lines in json.loads(output.splitlines()[-1]):
        found.append({})
        for line in lines:
            types = set(re.findall(r"Datatype: (\w+)", line.partition("Outputs:")[0]))
            for node in re.findall(r"\[ONNX Layer: (.*?)\]", line):
                found[-1].setdefault(node, set()).update(types)
    return found


def _list_layers(paths):
    import tensorrt_rtx as trt

    class Logger(trt.ILogger):
        def log(self, severity, message):
            lines.extend(line for line in message.splitlines() if "LayerType" in line)

    logger = Logger()
    for path in paths:
        lines, builder = [], trt.Builder(logger)
        network, config = builder.create_network(0), builder.create_builder_config()
        parser = trt.OnnxParser(network, logger)
        assert parser.parse_from_file(path), parser.get_error(0).desc()
        config.profiling_verbosity, config.num_compute_capabilities = trt.ProfilingVerbosity.DETAILED, 1
        config.set_compute_capability(trt.ComputeCapability.SM89, 0)
        assert builder.build_serialized_network(network, config) is not None, path
        yield lines


if __name__ == "__main__":
    print(json.dumps(list(_list_layers(sys.argv[1:]))))
