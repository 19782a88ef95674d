import logging

import numpy as np
import pytest

from mpsearch.backends import selection
from mpsearch.backends.isolation.runtime import Latencies
from mpsearch.backends.nvidia import device_variables
from mpsearch.backends.timing import summarize, time_interleaved
from mpsearch.records.errors import BackendUnavailableError
from mpsearch.records.options import Options


@pytest.fixture
def broken_driver(monkeypatch):
    monkeypatch.setattr(selection, "gpu_present", lambda: True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")


def test_auto_emulates_without_a_gpu_and_says_why(monkeypatch, caplog):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    caplog.set_level(logging.INFO, "mpsearch")
    assert selection.select_platform(Options()).environment.gpu == "L4"
    assert "no NVIDIA GPU" in caplog.text


def test_a_gpu_that_does_not_work_never_turns_into_an_estimate(broken_driver):
    with pytest.raises(BackendUnavailableError, match=r"has an NVIDIA GPU.*tensorrt.*cuda.*--backend emulate"):
        selection.select_platform(Options())


def test_auto_goes_on_to_cuda_and_warns_of_other_work(broken_driver, stand_in, monkeypatch, caplog):
    monkeypatch.setattr(selection, "busy_percent", lambda device: 80)
    assert selection.select_platform(Options()).environment.backend == "cuda"
    assert "80% busy" in caplog.text


def test_the_interval_covers_the_true_rate():
    rng = np.random.default_rng(0)
    timings = [summarize([Latencies(rng.normal(0.01, 0.001, 5).tolist()) for _ in range(10)]) for _ in range(400)]
    assert np.mean([timing.interval[0] < 100 < timing.interval[1] for timing in timings]) == pytest.approx(
        0.95, abs=0.03
    )


def test_timers_take_turns():
    order = []

    def timer(name, seconds):
        return lambda calls: order.append(name) or Latencies([seconds] * calls)

    first, second = time_interleaved([timer("a", 0.01), timer("b", 0.02)])
    assert (first.qps, second.qps, second.latency_p99_ms) == pytest.approx((100, 50, 20))
    assert order[-20:] == ["a", "b"] * 10


def test_devices_count_as_in_nvidia_smi_unless_the_user_has_listed_some(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert device_variables(1) == {"CUDA_VISIBLE_DEVICES": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3, 5")
    assert device_variables(1) == {"CUDA_VISIBLE_DEVICES": "5"}
