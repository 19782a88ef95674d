"""The report and the dashboard, in a real browser."""

import json
import re
import shlex
import socket
import urllib.request
from contextlib import suppress
from pathlib import Path

import onnx
import pytest
from selenium.webdriver import ActionChains
from selenium.webdriver.common.by import By

import mpsearch
from mpsearch.records.assignment import Assignment
from mpsearch.records.measurement import Goals, Measurement, OutputScore, Point, Scores, Shares, Timing
from mpsearch.report.verdict import why_chosen
from mpsearch.search.choice import choose
from tests import chromium
from tests.processes import free_port, started, wait_until

HOSTILE = "</script><img src=x onerror=alert(1)><b>{{7*7}}&amp;"


@pytest.fixture
def browser(tmp_path):
    if not chromium.is_installed():
        pytest.skip("needs chromium and chromedriver")
    with chromium.headless(tmp_path / "profile") as driver:
        yield driver


@pytest.fixture
def result(case):
    given = case("residual_overflow")
    model = onnx.load(given.model)
    for node in model.graph.node:
        node.name = HOSTILE + node.name
    onnx.save(model, "model.onnx")
    return mpsearch.optimize(
        "model.onnx", data=given.data, backend="emulate", objective="fp16-share", trials=10, rescale=False, out="out"
    )


def errors(browser):
    return [entry["message"] for entry in browser.get_log("browser") if entry["level"] == "SEVERE"]


def show(browser, folder="out"):
    browser.get(Path(folder, "report.html").resolve().as_uri())
    wait_until(lambda: browser.find_elements(By.CSS_SELECTOR, "#ranges .point"), 30)
    return lambda selector: browser.find_elements(By.CSS_SELECTOR, selector)


def front_points(browser):
    return browser.find_elements(By.CSS_SELECTOR, "#front .tracefront .point")


def test_the_report(browser, result):
    find = show(browser)
    assert len(front_points(browser)) == len(result.front) > 2
    legend = [item.text for item in find("#front .legendtext")]
    assert {"FP32 (TF32)", "all-FP16", "chosen", "floor 0.99"} <= set(legend)
    assert find("#verdict")[0].text == result.verdict
    assert HOSTILE in find("#clusters details")[0].get_attribute("textContent")
    buttons = [item.get_attribute("data-title") for item in find(".modebar-btn")]
    assert "Zoom" in buttons and not any("Share" in title for title in buttons)
    assert "the default metric 0.99" in find("#outputs")[0].text and re.search(
        r"search/\d+\.npz", find("#outputs")[0].text
    )
    assert "--out out" in find("#reproduce")[0].text
    assert not find("img, td b") and not errors(browser)


def test_a_point_is_chosen_from_the_table(browser, result, cli):
    find = show(browser)
    assert [int(row.get_attribute("data-trial")) for row in find("#points tbody tr")] == result.front["trial"].tolist()
    assert find("#points .chosen")[0].get_attribute("data-trial") == str(result.manifest.result.trial)
    trial = result.front["trial"].tolist()[1]
    find("#points tbody td:first-child")[0].click()
    find("#points tbody td:first-child")[1].click()
    assert [item.text for item in find("#front .annotation")] == [f"trial {trial}"]
    command = find("#picked-command")[0].text
    assert command == f"mpsearch select out --trial {trial}"
    find("#copy")[0].click()
    assert browser.execute_script("return getSelection().toString()") == command and not errors(browser)

    cli(*shlex.split(command)[1:], "--out", "my copy")
    assert mpsearch.Manifest.load("my copy/manifest.json").result.trial == trial
    find = show(browser, "my copy")
    assert (
        find("#points .chosen")[0].get_attribute("data-trial") == str(trial) and "asked for" in find("#choice")[0].text
    )
    assert find("#reproduce")[0].text.endswith(f"\nmpsearch select out --out 'my copy' --trial {trial}")


def test_front_points_win_the_hover(browser, result):
    find, trials = show(browser), result.front["trial"].tolist()
    for point in front_points(browser):
        ActionChains(browser).move_to_element(find("h1")[0]).pause(0.1).move_to_element(point).pause(0.2).perform()
        shown = wait_until(lambda: find("#front .hovertext"), 5)[0].get_attribute("textContent")
        assert any(shown.startswith(f"trial {trial}share") for trial in trials), shown


def test_the_report_fits_a_phone(browser, result):
    screen = {"width": 390, "height": 844, "deviceScaleFactor": 1, "mobile": True}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    find = show(browser)
    browser.execute_script("document.querySelectorAll('details').forEach((item) => item.open = true)")
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 390
    assert min(cell.rect["width"] for cell in find("td.name, td.sentence")) > 200
    for chart in ("#front", "#ranges"):
        toolbar, legend = (find(f"{chart} {part}")[0].rect for part in (".modebar", ".legend"))
        assert toolbar["y"] + toolbar["height"] <= legend["y"] and legend["x"] + legend["width"] <= 390


def test_the_report_follows_the_dark_style(browser, result):
    def lightness(selector, name):
        return int(re.search(r"\d+", find(selector)[0].value_of_css_property(name))[0])

    find = show(browser)
    for scheme in ("dark", "light"):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        dark = scheme == "dark"
        wait_until(lambda dark=dark: (lightness("#front .main-svg", "background-color") < 60) is dark, 10)
        assert (lightness("body", "background-color") < 60) is dark
        assert (lightness("body", "color") > 200) is (lightness("#front .legendtext", "fill") > 200) is dark


def test_every_fp32_layer_of_a_long_model_is_reachable(browser, case, cli):
    given = case("long_sequence_model")
    manifest = mpsearch.optimize(
        given.model, data=given.data, fp32="320:600", rescale=False, trials=3, objective="fp16-share", out="out"
    ).manifest
    find = show(browser)
    listed = browser.execute_script("return [...document.querySelectorAll('#clusters li')].map((li) => li.textContent)")
    kept = [layer.name for layer in manifest.layers if layer.reason]
    assert sorted(text.split()[1] for text in listed) == sorted(kept) and len(kept) > 250
    assert {"must be FP32", "FP32 by choice"} <= {item.text for item in find(".key")}
    assert browser.execute_script("return document.getElementById('precision')._fullLayout.xaxis.range[0]") == 0
    find("#filter")[0].send_keys("OVERFLOW")
    rows = find("#clusters tbody tr:not([hidden])")
    assert 0 < len(rows) < len(find("#clusters tbody tr")) and all("must be FP32" in row.text for row in rows)
    nodes = cli("inspect", given.model, "--nodes", rows[0].find_element(By.TAG_NAME, "td").text).stdout.splitlines()
    assert len(nodes) == len(rows[0].find_elements(By.TAG_NAME, "li"))


def test_the_tie_rule_is_named_when_it_decides():
    def point(trial, qps, similarity):
        scores = Scores(outputs={"y": OutputScore(similarity=similarity, similarity_bound=similarity)}, noise=0)
        timing, shares = Timing(qps=qps, source="estimated"), Shares(multiply_adds=1, activations=1)
        found = Measurement(scores=scores, similarity_source="emulated", timing=timing, shares=shares, fp32_layers=0)
        return Point(trial, "planned", Assignment(bytes([trial])), found, True)

    goals = Goals(objective="qps", target_qps=None, min_similarity=0.99, floors={"y": 0.99})
    for qps, words in ((1002, "Trial 2 is ahead by 0.20%. Within 0.5% that is a tie"), (1100, "2 is the fastest")):
        points = [point(0, 500, 1), point(1, 1000, 0.999), point(2, qps, 0.995)]
        choice = choose(points, points[0], goals)
        assert words in why_chosen(choice, choice, goals)


def listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True


def fetch(port, path):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}{path}") as response:
        return json.load(response)


def test_the_dashboard(browser, result):
    with started("dashboard", "out", "--port", port := free_port()) as process:
        wait_until(lambda: f"Open http://127.0.0.1:{port}/" in process.read())
        study = fetch(port, "/api/studies/1")
        assert study["objective_names"] == ["FP16 share", "similarity (emulated)"]
        assert [trial["constraints"][0] <= 0 for trial in study["trials"]] == result.trials["qualifies"].tolist()
        for number in result.front["trial"]:
            trial = study["trials"][number]
            stored = fetch(port, f"/artifacts/1/{trial['trial_id']}/{trial['artifacts'][0]['artifact_id']}")
            assert mpsearch.Manifest.model_validate(stored).result.trial == number
        browser.get(f"http://127.0.0.1:{port}/")
        wanted = f"The winner is trial {result.manifest.result.trial}.", "Goals: the largest FP16 share", "least 0.99"
        wait_until(lambda: all(text in browser.find_element(By.TAG_NAME, "body").text for text in wanted), 60)
        browser.get(f"http://127.0.0.1:{port}/dashboard/studies/1")
        wait_until(
            lambda: len(browser.find_elements(By.CSS_SELECTOR, "#graph-pareto-front .point")) >= len(result.front), 60
        )
        assert not errors(browser)


def test_the_dashboard_waits_for_a_search_and_follows_select(case, cli):
    given = case("residual_overflow")
    with started("dashboard", "out", "--port", port := free_port()) as process:
        wait_until(lambda: "Waiting for a search" in process.read())
        result = mpsearch.optimize(given.model, data=given.data, objective="fp16-share", trials=10, out="out")
        wait_until(lambda: listening(port))
        selected = mpsearch.select("out", min_similarity=1 - 1e-6)
        assert selected.trials["qualifies"].sum() < result.trials["qualifies"].sum()
        wanted = selected.trials["qualifies"].tolist()
        wait_until(lambda: [t["constraints"] <= [0] for t in fetch(port, "/api/studies/1")["trials"]] == wanted, 30)


def test_the_dashboard_gives_up_on_a_folder_that_no_search_claims(cli, monkeypatch):
    monkeypatch.setattr("mpsearch.jobs.dashboard._GRACE_SECONDS", 0.1)
    assert "holds no study. Give a folder" in cli("dashboard", "nowhere", status=2).output
