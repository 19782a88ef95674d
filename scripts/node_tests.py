"""Runs the rewrite and the emulator over all of ONNX's node tests with FP32 inputs, and prints the counts.

With `--tensorrt [FORMAT]`, it lists instead the tests that TensorRT-RTX builds in FP32 but not in that format (FP16 by
default), beyond the nodes that backends/tensorrt/refusals.py and the table of formats know.
"""

import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from mpsearch.records.formats import Precision
from tests.node_cases import cases_with_fp32_inputs, check_case, unknown_refusals

if sys.argv[1:2] == ["--tensorrt"]:
    sys.exit(unknown_refusals(cases_with_fp32_inputs(), Precision(*sys.argv[2:] or ["fp16"])))

counts = Counter()
for case in cases_with_fp32_inputs():
    try:
        counts["pass" if check_case(case) else "ONNX Runtime does not run"] += 1
    except Exception as error:
        counts["fail"] += 1
        print(f"{case.name}: {type(error).__name__}: {' '.join(str(error).split())[:300]}", flush=True)
print(f"{counts.total()} node tests have FP32 inputs; ONNX Runtime runs {counts['pass'] + counts['fail']}.")
print(f"{counts['pass']} passed, {counts['fail']} failed")
sys.exit(1 if counts["fail"] else 0)
