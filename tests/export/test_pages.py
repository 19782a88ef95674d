"""The report and the dashboard, in a real browser."""

import json
import os
import shutil
import socket
import urllib.request
from contextlib import suppress

import onnx
import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

import mpsearch
from tests.processes import free_port, started, wait_until

HOSTILE = "</script><img src=x onerror=alert(1)><b>{{7*7}}&amp;"
QUIET = ("disable-gpu", "disable-quic", "no-first-run", "disable-background-networking", "disable-component-update")


@pytest.fixture
def browser(tmp_path):
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = ["headless", *QUIET, "disable-sync", f"user-data-dir={tmp_path / 'profile'}", "window-size=1300,1400"]
    flags += ["host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", *["no-sandbox"] * (os.geteuid() == 0)]
    for flag in flags:
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


@pytest.fixture
def result(case):
    given = case("residual_overflow")
    model = onnx.load(given.model)
    for node in model.graph.node:
        node.name = HOSTILE + node.name
    onnx.save(model, "model.onnx")
    return mpsearch.optimize(
        "model.onnx", data=given.data, backend="emulate", objective="fp16-share", trials=10, out="out"
    )


def errors(browser):
    return [entry["message"] for entry in browser.get_log("browser") if entry["level"] == "SEVERE"]


def test_the_report(browser, result):
    browser.get((result.folder / "report.html").resolve().as_uri())
    wait_until(lambda: browser.find_elements(By.CSS_SELECTOR, "#ranges .point"), 30)
    drawn = browser.find_elements(By.CSS_SELECTOR, "#front .trace")[1].find_elements(By.CSS_SELECTOR, ".point")
    assert len(drawn) == len(result.front) > 2
    legend = [item.text for item in browser.find_elements(By.CSS_SELECTOR, "#front .legendtext")]
    assert {"FP32 (TF32)", "all-FP16", "chosen", "floor 0.99"} <= set(legend)
    assert browser.find_element(By.ID, "verdict").text == result.verdict
    assert HOSTILE in browser.find_element(By.TAG_NAME, "details").get_attribute("textContent")
    buttons = [item.get_attribute("data-title") for item in browser.find_elements(By.CSS_SELECTOR, ".modebar-btn")]
    assert "Zoom" in buttons and not any("Share" in title for title in buttons)
    assert not browser.find_elements(By.CSS_SELECTOR, "img, td b") and not errors(browser)


def test_the_dashboard(browser, result):
    port = free_port()

    def listening():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    def fetch(path):
        with urllib.request.urlopen(f"http://127.0.0.1:{port}{path}") as response:
            return json.load(response)

    with started("dashboard", "out", "--port", port):
        wait_until(listening)
        study = fetch("/api/studies/1")
        assert study["objective_names"] == ["FP16 share", "similarity (emulated)"]
        assert f"The winner is trial {result.manifest.result.trial}." in study["note"]["body"]
        assert [trial["constraints"][0] <= 0 for trial in study["trials"]] == result.trials["qualifies"].tolist()
        for number in result.front["trial"]:
            trial = study["trials"][number]
            stored = fetch(f"/artifacts/1/{trial['trial_id']}/{trial['artifacts'][0]['artifact_id']}")
            assert mpsearch.Manifest.model_validate(stored).result.trial == number
        browser.get(f"http://127.0.0.1:{port}/dashboard/studies/1")
        wait_until(
            lambda: len(browser.find_elements(By.CSS_SELECTOR, "#graph-pareto-front .point")) >= len(result.front), 60
        )
        browser.save_screenshot("dashboard.png")
        assert not errors(browser)
