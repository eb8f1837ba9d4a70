"""The real `langcbm ui`: a model owner's documented steps in the browser, and its REST API."""

import csv
import json
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from playwright.sync_api import TimeoutError as BrowserTimeoutError
from playwright.sync_api import expect

import langcbm
from langcbm import LangCBMError
from langcbm.deploy.batch.job import Job
from langcbm.deploy.batch.run import run_job
from langcbm.pipeline import paths
from langcbm.pipeline.tracking import registration, training_runs
from langcbm.pipeline.tracking.runs import ensure_registered_model
from langcbm.scoring.registry.download import pull_model
from langcbm.scoring.registry.store import open_store
from tests.browser import (
    browser,  # noqa: F401
    page,  # noqa: F401
)
from tests.deploy.server.running import wait_until

INTENDED_USE_LINES = [
    "See www.example.org, http://example.org, a@example.org, @lab and :smile: &amp; 5 < 6.",
    "1. Not for *screening* <img src=x> | [a](b) `c` ~~d~~ _e_ <!-- End of card --> \\",
    "- # $1 ¨T",
]
TIMEOUT_MS = 60_000


@pytest.fixture
def server(project, tmp_path):
    """A running `langcbm ui`, which must print no error and exit with 0."""
    with open_store() as store:
        ensure_registered_model(store, "cells")
    command = [Path(sys.executable).with_name("langcbm"), "ui", "--port", "0"]
    with (
        (stderr_path := tmp_path / "stderr.txt").open("w") as stderr,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True) as process,
    ):
        try:
            process.stdout.readline()
            url = process.stdout.readline().strip()
            base_url, token = re.fullmatch(r"(.+/)\?token=(\w+)#/models/cells\?.+", url).groups()
            yield SimpleNamespace(url=url, base_url=base_url, token=token, process=process)
        finally:
            process.send_signal(signal.SIGCONT)
            process.send_signal(signal.SIGINT)
    assert (process.returncode, stderr_path.read_text()) == (0, "")


def open_version(tab, base_url, number):
    tab.goto(f"{base_url}#/models/cells")
    tab.get_by_role("link", name=f"Version {number}").click()
    tab.get_by_role("heading", name=f"Version {number}").wait_for()


def set_champion_alias(tab):
    add = tab.get_by_role("button", name="Add", exact=True)
    dialog = tab.get_by_role("dialog")
    for _ in range(3):  # a page that is still loading can lose the click
        with suppress(BrowserTimeoutError):
            if not dialog.is_visible():
                add.or_(tab.get_by_role("button", name="Edit aliases")).first.click()
            dialog.get_by_role("combobox").wait_for(timeout=10_000)
            break
    dialog.get_by_role("combobox").fill("champion")
    tab.keyboard.press("Enter")
    dialog.get_by_role("button", name="Save aliases").click()
    dialog.wait_for(state="hidden")


def copy_version(tab, model):
    tab.get_by_role("button", name="Promote model").click()
    dialog = tab.get_by_role("dialog")
    dialog.get_by_role("combobox").click()
    tab.get_by_text("Create New Model").last.click()
    dialog.get_by_role("textbox").fill(model)
    dialog.get_by_role("button", name="Promote").click()
    tab.get_by_text("Copied from").wait_for()


def test_ui_shows_card_and_supports_promotion_rollback_and_copy(
    server,
    page,  # noqa: F811
    client,
    register_version,
    tiny_images,
    tmp_path,
):
    def get_scoring_versions(uri="models:/cells@champion"):
        output_path = tmp_path / f"results-{len([*tmp_path.glob('results-*.csv')])}.csv"
        run_job(Job(tiny_images, uri, output_path))
        with output_path.open(encoding="utf-8-sig") as file:
            return {row["model_version"] for row in csv.DictReader(file)}

    paths.PARAMS.write_text(
        json.dumps({"name": "cells", "card": {"intended_use": "\n".join(INTENDED_USE_LINES)}})
    )
    client.set_registered_model_alias("cells", "champion", str(register_version(0.75).version))
    register_version(0.875)
    register_version(0.5)
    base_url = server.base_url
    page.context.route(lambda url: not url.startswith(base_url), lambda route: route.abort())

    # The address that `register` prints asks for the token, and then leads to the version.
    page.goto(f"{base_url}#/models/cells/versions/2")
    for token in ("wrong", server.token):
        page.get_by_role("heading", name="Token required").wait_for()
        page.get_by_label("Token").fill(token)
        with page.expect_navigation():
            page.get_by_role("button", name="Open").click()
    page.get_by_role("heading", name="Version 2").wait_for()

    page.context.clear_cookies()
    page.goto(server.url)
    for number, gate_result in ((2, "Passed ·"), (3, "Failed ·")):
        row = page.get_by_role("row").filter(has_text=f"Version {number}")
        expect(row).to_contain_text(gate_result, timeout=TIMEOUT_MS)
    assert page.url.startswith(f"{base_url}#/models/cells")
    page.screenshot(path=tmp_path / "versions.png")

    open_version(page, base_url, 2)
    gate_result = page.get_by_role("heading", name="Passed the quality gate")
    gate_result.wait_for()
    card = gate_result.locator("..")
    assert set(INTENDED_USE_LINES) < set(card.locator("p").all_inner_texts())
    assert card.get_by_role("link").all_inner_texts() == [
        "Open the full card",
        "download it",
        "loss curves",
        "data checks",
    ]
    expect(card).to_contain_text("To promote this version, run langcbm promote cells 2")
    expect(card.get_by_role("row", name="Label accuracy").first).to_contain_text("+12.5")
    expect(card.get_by_role("cell", name="<b>A|B</b> *x*")).to_be_visible()
    assert card.locator("img").count() == 4
    for image in card.locator("img").all():
        assert image.evaluate("img => img.decode().then(() => img.naturalWidth)") > 300
    page.screenshot(path=tmp_path / "version.png")

    with page.expect_popup() as popup:
        card.get_by_role("link", name="Open the full card").click()
    full_card = popup.value.frame_locator("iframe")
    expect(full_card.get_by_text("Model card of cells/2")).to_be_visible(timeout=TIMEOUT_MS)
    assert set(INTENDED_USE_LINES) < set(full_card.locator("p").all_inner_texts())
    assert full_card.locator("img").first.evaluate("img => img.naturalWidth") > 300
    popup.value.screenshot(path=tmp_path / "card.png")
    popup.value.close()
    with page.expect_download() as download:
        card.get_by_role("link", name="download it").click()
    assert "Model card of cells/2" in download.value.path().read_text()

    with page.expect_popup() as popup:
        card.get_by_role("link", name="loss curves").click()
    expect(popup.value.locator(".js-plotly-plot").first).to_be_visible(timeout=TIMEOUT_MS)
    popup.value.screenshot(path=tmp_path / "curves.png")
    popup.value.close()
    with page.expect_popup() as popup:
        card.get_by_role("link", name="data checks").click()
    report = popup.value.frame_locator("iframe")
    expect(report.get_by_text("All checks passed")).to_be_visible(timeout=TIMEOUT_MS)
    popup.value.close()

    set_champion_alias(page)
    assert get_scoring_versions() == {"cells/2"}
    open_version(page, base_url, 1)
    set_champion_alias(page)
    assert get_scoring_versions() == {"cells/1"}

    copy_version(page, "live")
    assert client.get_registered_model("live").aliases == {}
    set_champion_alias(page)
    client.delete_model_version("cells", "1")
    assert get_scoring_versions("models:/live@champion") == {"live/1"}
    assert pull_model("models:/live@champion", tmp_path / "good").version == "live/1"

    open_version(page, base_url, 3)
    page.get_by_role("heading", name="Failed the quality gate").wait_for()
    copy_version(page, "unfit")
    set_champion_alias(page)
    assert client.get_model_version("unfit", "1").tags["gate"] == "failed"
    pull_model("models:/unfit@champion", tmp_path / "bad")
    for source in ("models:/unfit@champion", tmp_path / "bad"):
        with pytest.raises(LangCBMError, match="unfit/1 failed its quality gate"):
            langcbm.load(source)
    assert page.external_requests == []


def check_authentication(server, client):
    alias = {"name": "cells", "version": "1", "alias": "champion"}
    alias_path = "ajax-api/2.0/mlflow/registered-models/alias"
    run_id = client.get_model_version("cells", "1").run_id
    read_paths = [
        "",
        "?token=wrong",
        "?token=%E2%82%AC",
        "api/2.0/mlflow/registered-models/search",
        f"get-artifact?run_uuid={run_id}&path=card.html",
    ]
    with httpx.Client(base_url=server.base_url, trust_env=False, timeout=60) as http:
        assert {http.get(path).status_code for path in read_paths} == {401}
        assert http.post(alias_path, json=alias).status_code == 401
        assert "HttpOnly" in http.get(server.url).headers["set-cookie"]
        other_origin = {"Origin": "http://127.0.0.1:1"}
        assert http.post(alias_path, json=alias, headers=other_origin).status_code == 403
        assert "champion" not in client.get_registered_model("cells").aliases
        assert http.post(alias_path, json=alias).status_code == 200
    assert client.get_registered_model("cells").aliases["champion"] == 1


def test_api_requires_token_and_training_survives_outages(
    server, client, register_version, monkeypatch, capsys
):
    """One test, because each start of the server takes seconds."""

    def get_losses(run_id):
        return [(metric.step, metric.value) for metric in client.get_metric_history(run_id, "loss")]

    def wait_for_stderr(text):
        wait_until(lambda: text in capsys.readouterr().err)

    def train(weights):
        (paths.SFT_ADAPTER / "weights").write_text(weights)
        return training_runs.track_training_run("cells", "adapter", paths.SFT_ADAPTER, {})

    def set_available(is_available):
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "60" if is_available else "1")
        server.process.send_signal(signal.SIGCONT if is_available else signal.SIGSTOP)

    register_version(0.9)
    check_authentication(server, client)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.base_url)
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", server.token)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(training_runs, "FLUSH_INTERVAL_SECONDS", 0.01)

    # One outage at the start, and one in mid-run.
    set_available(False)
    with train("a") as log:
        wait_for_stderr("Training continues")
        log(1, {"loss": 3.0})
        set_available(True)
        wait_for_stderr("available again")
        set_available(False)
        log(2, {"loss": 2.0})
        wait_for_stderr("Training continues")
        log(3, {"loss": 1.0})
        set_available(True)
    run_id = client.get_model_version("cells-adapter", "2").run_id
    assert get_losses(run_id) == [(1, 3.0), (2, 2.0), (3, 1.0)]

    # One that outlasts the training, and ends while `register` waits.
    with train("b") as log:
        set_available(False)
    wait_for_stderr("the `register` stage will record it")
    clock = SimpleNamespace(monotonic=lambda: 0, sleep=lambda _: set_available(True))
    monkeypatch.setattr(registration, "time", clock)
    register_version(0.9)
    assert get_losses(client.get_model_version("cells-adapter", "3").run_id) == [(1, 2.0), (5, 0.5)]
    runs = client.search_runs([client.get_experiment_by_name("cells").experiment_id])
    assert {run.info.status for run in runs} == {"FINISHED", "KILLED"}
