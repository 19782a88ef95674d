"""Points WebGPU at Mesa's software adapter, if `.ci/run` has installed it and no driver was chosen."""

import os
from pathlib import Path

PREFIX = Path(__file__).resolve().parents[1] / ".venv-lavapipe"


def use_if_installed():
    driver = next(PREFIX.glob("share/vulkan/icd.d/lvp_icd*.json"), None)
    if driver and "VK_DRIVER_FILES" not in os.environ:
        os.environ |= {"VK_DRIVER_FILES": str(driver), "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1"}
