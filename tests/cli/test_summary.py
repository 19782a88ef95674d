from types import SimpleNamespace

from mpsearch.cli.summary import show_patterns
from mpsearch.cli.terminal import Terminal


def pattern(name, precision):
    return SimpleNamespace(name=name, precision=precision, layers=[name], op_types="Add", reason="rounding")


def test_patterns_that_are_not_shown_are_counted_under_their_own_precision(capsys):
    patterns = [pattern("sum", "BF16"), *(pattern(f"add{index}", "FP32") for index in range(10))]
    show_patterns(Terminal(as_json=False), [*patterns, pattern("early", "FP16"), pattern("late", "FP16")])
    fp32, bf16, fp16 = capsys.readouterr().out.strip().split("\n\n")
    assert fp32.startswith("Kept in FP32:") and fp32.endswith("and 3 more patterns, which the manifest lists.")
    assert "sum (Add)" in bf16 and "more" not in bf16
    assert "early (Add)" in fp16 and fp16.endswith("and 1 more pattern, which the manifest lists.")
