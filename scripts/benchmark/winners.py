"""Runs the winner of a finished search on further samples."""

from collections.abc import Callable
from pathlib import Path

from mpsearch import Manifest
from mpsearch.backends.emulation.backend import Emulator
from mpsearch.cost.kernels import KERNELS
from mpsearch.model.layers import from_layers
from mpsearch.rewrite.exponents import mended
from mpsearch.similarity.metrics import relative_l2
from mpsearch.store.manifest import load_matching


def emulated(model: Path, out: Path) -> Callable:
    """The winner in the folder `out`, with TensorRT's kernels."""
    manifest = Manifest.load(out / "manifest.json")
    searched = mended(load_matching(manifest, model, False)[0], manifest)
    winner = from_layers(searched, manifest.layers)
    return Emulator(searched, KERNELS["tensorrt"]).runner(winner, tf32=manifest.build.tf32)


def errors(exact: Callable, run: Callable, sample: dict) -> tuple[float, float]:
    """The error of the whole first output, and that of the positions that are not padding."""
    want, got = (next(iter(outputs.values())).astype(float) for outputs in (exact(sample), run(sample)))
    used = sample["attention_mask"] > 0
    return relative_l2(want, got), relative_l2(want[used], got[used])
