"""The result in a sentence."""

from mpsearch.records.assignment import Precision
from mpsearch.records.front import Choice
from mpsearch.records.manifest import Manifest


def verdict(manifest: Manifest, choice: Choice) -> str:
    result = manifest.result
    speed = f"{result.qps or 0:,.1f} QPS ({manifest.environment.speed_label(result.qps_source)})"
    similarity = f"similarity {result.similarity:.6g} ({result.similarity_source})"
    if choice.fp16_buys_nothing:
        return f"FP16 buys nothing for this model on this device, so the answer is FP32: {speed}, {similarity}."
    if choice.point.origin == "fp32":
        return f"The answer is FP32: {speed}, {similarity}."
    kept = sum(layer.precision is Precision.FP32 for layer in manifest.layers)
    ratio = f", {result.qps / result.fp32.qps:.2f}x FP32," if result.qps and result.fp32 and result.fp32.qps else ""
    everything = result.all_fp16
    broken = ""
    if everything and everything.similarity < result.min_similarity:
        broken = f"; all-FP16 is broken (similarity {everything.similarity:.6g})"
    return (
        f"With {kept:,} of {len(manifest.layers):,} layers in FP32 and {result.fp16_mac_share:.1%} of the "
        f"multiply-adds in FP16, the model gives {speed}{ratio} at {similarity}{broken}."
    )
