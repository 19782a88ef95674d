"""The whole search on long models, beside one AutoCast conversion."""

import os
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
from environments import RUNS, mpsearch, peer, timed

from tests import cases


def measured(command: list) -> tuple[float, float]:
    """Seconds on the clock, and peak resident memory in GB."""
    started = time.monotonic()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {' '.join(map(str, command))}")
    return time.monotonic() - started, usage.ru_maxrss * 1024 / 1e9


def afresh(command: list, out: Path) -> tuple[float, float]:
    shutil.rmtree(out, ignore_errors=True)
    return measured([*command, "--out", out])


def main() -> None:
    seconds = {}
    # A short search varies by a fifth from run to run, so it is repeated.
    for size, repeats in ((3000, 3), (30000, 1)):
        folder = RUNS / f"long-{size}"
        shutil.rmtree(folder, ignore_errors=True)
        cases.write("long_sequence_model", folder, size)
        for objective in ("qps", "fp16-share"):
            arguments = "--data", folder / "search", "--objective", objective, "--backend=emulate", "--no-build-check"
            command = mpsearch("optimize", folder / "model.onnx", *arguments)
            took, peak = np.median([afresh(command, folder / objective) for _ in range(repeats)], axis=0)
            growth = took / seconds.setdefault(objective, took)
            print(f"mpsearch, {size} nodes, {objective}: {took:.0f} s ({growth:.1f}x), {peak:.2f} GB", flush=True)
    folder = RUNS / "long-3000"
    took = timed(mpsearch("select", folder / "fp16-share"), folder / "build.log")[1]
    print(f"select with the build check, 3000 nodes: {took:.0f} s", flush=True)
    status, took = timed(peer("autocast-65504", folder, folder / "autocast.onnx"), folder / "autocast.log")
    print(f"AutoCast, 3000 nodes: {took:.0f} s, status {status}; ratio {max(seconds.values()) / took:.2f}")
