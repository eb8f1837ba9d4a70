"""The review page in Chromium, operated by keyboard wherever a shortcut exists."""

import random
from contextlib import ExitStack
from dataclasses import replace

import pytest
from PIL import Image
from playwright.sync_api import expect

import langcbm
from langcbm.files import PACKAGE_DATA_DIRECTORY
from tests.browser import (
    browser,  # noqa: F401
    open_browser_page,
)
from tests.deploy.server.running import wait_until
from tests.review.scored import (
    make_model_directory,
    make_vlm_output,
    predict_from_outputs,
    sample_annotation,
    write_scored_results,
)
from tests.review.server import CERTAIN_ROW, INCOMPLETE_ROW, OOD_ROW, SKY_CONCEPTS, UNCERTAIN_ROW

expect.set_options(timeout=60_000)


INPUT_GUARD_MS, READING_TIME_MS, POLL_INTERVAL_MS = 800, 2000, 3000
TOKEN, NEW_TOKEN = "0123456789abcdef", "fedcba9876543210"


@pytest.fixture
def open_tab(browser):  # noqa: F811
    """Each tab has its own storage, and a clock that advances only through `clock.run_for`."""
    tabs, blocked = [], []

    def create_tab():
        tabs.append(page := stack.enter_context(open_browser_page(browser)))
        page.on("console", lambda line: "Content Security" in line.text and blocked.append(line))
        page.clock.install(time=0)
        page.clock.pause_at(3600)
        return page

    with ExitStack() as stack:
        yield create_tab
        assert [
            problem for page in tabs for problem in page.uncaught_errors + page.external_requests
        ] + blocked == []


@pytest.fixture
def tab(open_tab):
    return open_tab()


def open_review(tab, server, row=None, who="reader 1", fragment=""):
    tab.goto(
        server.url + (fragment if row is None else f"/#case={server.session.get_case_id(row)}")
    )
    submit_dialog(tab, "Who is reviewing?", who)
    expect(tab.locator("#case")).to_have_attribute("aria-busy", "false")


def get_changes(server):
    return [
        (line["who"], line["path"], change["field"], change["new"])
        for line in server.read_log()
        for change in line["changes"]
    ]


def submit_dialog(tab, title, text):
    expect(tab.get_by_role("dialog", name=title)).to_be_visible()
    submit_text(tab, text)


def submit_text(tab, text):
    tab.keyboard.insert_text(text)
    tab.keyboard.press("Enter")


def press(tab, keys, **texts):
    """Wait out the input guard, press `keys`, and wait until each element holds its text."""
    if keys and tab.locator("#accept").get_attribute("aria-disabled"):
        tab.clock.run_for(INPUT_GUARD_MS)
    for key in keys.split():
        tab.keyboard.press(key)
    for name, text in texts.items():
        assertions = expect(tab.locator(f"#{name}"))
        (assertions.to_have_text if name == "path" else assertions.to_contain_text)(text)


def test_keyboard_corrects_finishes_undoes_and_exports_case(tab, server):
    open_review(tab, server)
    press(tab, "", path="ward/uncertain.png", label="sky", hint="barred given “It has a bar.”")
    expect(tab.get_by_role("group", name="Bar")).to_contain_text("Most worth checking")
    press(tab, "1", label="barred", confidence="was sky", contributions="It has a bar")
    press(tab, "ArrowDown ArrowRight Enter", description="It has a yellow spot.")
    press(tab, "Delete", checked="1 of 3")
    press(tab, "t")
    submit_text(tab, "It is raining.")
    press(tab, "", message="Nothing was changed. Not understood: “It is raining.”")
    press(tab, "Control+a")
    submit_text(tab, "The ground is light blue")
    press(tab, "", message="Colour: light blue", checked="2 of 3")
    press(tab, "Escape i")
    submit_text(tab, "P 007")
    press(tab, "a f", path="ood.png", summary="1 of 4 done")
    press(tab, "u", path="ward/uncertain.png", message="Undone", diagnosis="No diagnosis")
    press(tab, "d")
    submit_dialog(tab, "Your diagnosis", "LEA")
    press(tab, "", path="ood.png")
    press(tab, "p", diagnosis="leaf recorded by you, unlike the model’s", label="barred")

    tab.reload()
    press(tab, "", path="ward/uncertain.png", checked="3 of 3")
    with tab.expect_download() as download:
        press(tab, "e")
    assert ",finished,leaf,sky,colour (was blue); bar (was no),spots,,P 007,reader 1," in (
        download.value.path().read_text()
    )
    assert len(server.read_log()) == 9


def test_queued_input_is_ignored_after_case_changes(tab, server):
    open_review(tab, server)
    tab.evaluate("for (const id of ['accept', 'confirm-all', 'accept']) window[id].click()")
    press(tab, "", path="ood.png", message="Input ignored")
    press(tab, "n", path="incomplete.png")
    assert [line["path"] for line in server.read_log()] == ["ward/uncertain.png"]


def test_ood_suggestion_requires_explicit_override(tab, server):
    open_review(tab, server, OOD_ROW)
    press(tab, "a f", checked="3 of 3", label="nothing")
    for last in ("Escape", "Enter"):
        assert len(server.read_log()) == 1
        press(tab, "v")
        expect(tab.get_by_role("dialog", name="Vouch for this picture?")).to_be_visible()
        press(tab, last)
    press(tab, "", label="sky")


def test_conflicting_edit_is_reported_and_not_saved(tab, server):
    open_review(tab, server)
    server.edit(UNCERTAIN_ROW, {"concept.bar": "yes"}, who="reader 2")
    tab.evaluate("for (const id of ['confirm-all', 'next']) window[id].click()")
    press(tab, "", message="reader 2 changed it", findings="Changed by reader 2 from no")
    expect(tab.locator("#accept")).to_be_disabled()
    assert len(server.read_log()) == 1
    press(tab, "a", message="Saved")
    assert (
        server.read_log()[1]["path"] == "ward/uncertain.png"
    )  # the task queued after the failure was dropped


def test_missing_value_and_unsaved_sentence_are_reported(tab, server):
    open_review(tab, server, INCOMPLETE_ROW)
    tab.locator(".finding", has_text="Needs an answer").first.locator(".confirm").click()
    press(tab, "", message="Choose a value first.")
    press(tab, "t")
    tab.keyboard.insert_text("It is raining.")
    press(tab, "Escape x", message="Your sentence is not saved.")
    for leave_case in (tab.locator("#next"), tab.locator("#queue button").first):
        tab.evaluate("message.textContent = ''")
        leave_case.click()
        press(tab, "", message="Your sentence is not saved.", path="incomplete.png")
    assert server.read_log() == []
    press(tab, "t Enter", message="Not understood")
    press(tab, "Escape x", message="Saved. incomplete.png")


def test_image_zooms_and_changed_image_blocks_review(tab, server, tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "images/certain.png")
    open_review(tab, server)
    canvas = tab.locator("#image")
    colour = canvas.evaluate("c => [...c.getContext('2d').getImageData(0, 0, 1, 1).data]")
    assert colour == [UNCERTAIN_ROW, 90, 200, 255]
    fitted = canvas.bounding_box()
    press(tab, "+ +")
    zoomed = canvas.bounding_box()
    assert zoomed["width"] == pytest.approx(2.25 * fitted["width"], abs=1)
    press(tab, "Shift+ArrowRight")
    assert canvas.bounding_box()["x"] == pytest.approx(zoomed["x"] - 60, abs=1)
    press(tab, "/")
    submit_text(tab, "certain.png")
    press(tab, "", page="2 cases")
    press(tab, "n", **{"image-error": "has changed"})
    expect(canvas).to_be_hidden()
    press(tab, "f", message="cannot be reviewed")
    tab.get_by_label("Search by").fill("failed")
    tab.clock.run_for(200)
    press(tab, "", reason="could not be read: damaged")
    expect(tab.locator("#review-panel")).to_be_hidden()
    assert server.read_log() == []


def test_page_escapes_markup_and_prompts_for_token(tab, start_server, tmp_path, model):
    markup = "<img src=x onerror=alert(1)><b>"
    sky = make_vlm_output(model.schema, SKY_CONCEPTS)
    (marked,) = predict_from_outputs(model, replace(sky, description=f"{sky.description} {markup}"))
    results = write_scored_results(
        tmp_path / f"{markup}.csv", model, {markup: marked}, {markup: [markup]}
    )
    server = start_server(results, token=TOKEN)
    tab.goto(server.url)
    submit_dialog(tab, "Enter the token", NEW_TOKEN)
    press(tab, "", **{"token-error": "That token is wrong."})
    submit_dialog(tab, "Enter the token", TOKEN)
    submit_dialog(tab, "Who is reviewing?", markup)
    press(
        tab,
        "",
        **dict.fromkeys(["file", "reviewer", "path", "ids", "description", "queue"], markup),
    )
    press(tab, "d")
    submit_dialog(tab, "Your diagnosis", markup)
    press(tab, "", diagnosis=markup, history=markup, message=markup)
    assert tab.locator("img, b").count() == 0


def test_two_reviewers_get_different_cases_and_see_each_others_edits(
    open_tab, start_server, results
):
    first, second = open_tab(), open_tab()
    open_review(first, start_server(results))
    open_review(second, server := start_server(results), who="reader 2")
    press(second, "", path="ood.png", queue="With reader 1")
    press(first, "f", path="incomplete.png")
    second.locator("#queue button", has_text="incomplete.png").click()
    press(second, "", colleagues="also open with reader 1")
    press(second, "x", path="certain.png", message="Saved. incomplete.png")
    first.clock.run_for(POLL_INTERVAL_MS)
    press(
        first, "", diagnosis="Cannot be assessed recorded by reader 2", colleagues="reader 2 just"
    )
    second.goto("about:blank")
    wait_until(
        lambda: server.query_queue(case_id=server.session.get_case_id(CERTAIN_ROW))["viewers"] == []
    )


@pytest.mark.parametrize("first_change", ["findings", "patient"])
def test_save_does_not_mark_other_reviewers_diagnosis_as_seen(tab, server, first_change):
    open_review(tab, server)
    server.edit(UNCERTAIN_ROW, {"diagnosis": "leaf"}, who="reader 2")
    if first_change == "findings":
        press(tab, "a f")
    else:
        tab.locator("#patient").fill("P1")
        tab.locator("#accept").click()
    press(tab, "", message="Not saved. While you had this case open, reader 2 changed it.")
    expect(tab.locator("#accept")).to_be_disabled()
    press(tab, "f", **{"prompt-text": "reader 2 recorded “diagnosis: leaf”."})
    press(tab, "Enter", message="Not saved. reader 2 recorded")
    assert server.case(UNCERTAIN_ROW)["diagnosis"] == "leaf"
    press(tab, "f")
    tab.get_by_role("button", name="Replace").click()
    press(tab, "", message="Saved. ward/uncertain.png: sky.")


def test_other_reviewers_correction_affects_accept_and_confirm_buttons(tab, server):
    open_review(tab, server)
    server.edit(UNCERTAIN_ROW, {"concept.bar": "yes"}, who="reader 2")
    tab.clock.run_for(POLL_INTERVAL_MS)
    press(tab, "", label="barred", colleagues="reader 2 just saved: Bar: no → yes.")
    press(tab, "f", message="Not saved. Corrections have changed the suggestion to barred.")
    expect(tab.locator("#accept")).to_be_disabled()
    tab.clock.run_for(INPUT_GUARD_MS)
    tab.get_by_role("button", name="Confirm Bar").dblclick()
    press(tab, "", message="Saved. Bar: yes confirmed.")
    tab.get_by_role("button", name="Leave Bar to the model").click()
    press(tab, "", **{"prompt-text": "reader 2 recorded “bar: yes”."})
    press(tab, "Escape", message="Not saved.", label="barred")
    server.edit(UNCERTAIN_ROW, {"concept.bar": "no"}, who="reader 2", replace=True)
    tab.clock.run_for(POLL_INTERVAL_MS - INPUT_GUARD_MS)
    press(tab, "", label="sky")
    tab.clock.run_for(READING_TIME_MS)
    press(tab, "f", message="Saved. ward/uncertain.png: sky.")


def test_repeated_click_or_key_records_nothing_on_next_case(
    tab, start_server, model, predictions, tmp_path
):
    predictions_by_path = {f"{number}.png": predictions["certain.png"] for number in range(4)}
    open_review(
        tab,
        server := start_server(
            write_scored_results(tmp_path / "results.csv", model, predictions_by_path)
        ),
    )
    for number, button in enumerate(("#accept", "#unassessable")):
        tab.locator(button).click()
        press(tab, "", path=f"{number + 1}.png")
        tab.clock.run_for(INPUT_GUARD_MS)
        tab.mouse.down(click_count=2)  # the second click of a slow double click
        tab.mouse.up(click_count=2)
    press(tab, "f", path="3.png")
    for _ in range(3):  # each press restarts the guard
        tab.clock.run_for(INPUT_GUARD_MS - 100)
        tab.keyboard.press("f")
    press(tab, "", message="Saved. 2.png: sky. Input ignored: look at 3.png first.")
    press(tab, "p", path="2.png")
    assert [change[1:3] for change in get_changes(server)] == [
        ("0.png", "diagnosis"),
        ("1.png", "unassessable"),
        ("2.png", "diagnosis"),
    ]


def test_undo_after_finish_reverts_diagnosis(tab, server):
    server.edit(OOD_ROW, {"concept.bar": "yes"})
    open_review(tab, server)
    press(tab, "f", path="ood.png", message="Saved. ward/uncertain.png")
    tab.locator("#undo").click()
    press(tab, "", path="ward/uncertain.png", message="Undone. Diagnosis: sky.")
    assert server.case(OOD_ROW)["findings"]["bar"]["by"] == "reader 1"
    press(tab, "n", path="ood.png")
    press(tab, "u", message="Undone. Bar: no → yes.")


def test_unsaved_input_survives_outage_and_restart_with_new_token(tab, start_server, results):
    server = start_server(results, token=TOKEN)
    open_review(tab, server, fragment=f"/#token={TOKEN}")
    assert TOKEN not in tab.url
    tab.reload()
    press(tab, "", path="ward/uncertain.png")
    server.stop()
    tab.locator("#sentence").fill("It has a bar.")
    press(tab, "Escape i")
    submit_text(tab, "P1")
    for visible in ("#outage", "#patient-unsaved"):
        expect(tab.locator(visible)).to_be_visible()

    server = start_server(results, token=NEW_TOKEN, port=server.port)
    tab.clock.run_for(POLL_INTERVAL_MS)
    press(tab, "", **{"token-error": "no longer valid"})
    tab.goto(f"{server.url}/#token={NEW_TOKEN}")
    press(tab, "", message="Saved. Patient id: P1.")
    for hidden in ("#outage", "#patient-unsaved", "#token"):
        expect(tab.locator(hidden)).to_be_hidden()
    expect(tab.locator("#sentence")).to_have_value("It has a bar.")
    assert NEW_TOKEN not in tab.url
    assert get_changes(server) == [("reader 1", "ward/uncertain.png", "patient", "P1")]


def test_lost_response_causes_no_conflict_and_writes_once(tab, server):
    def drop_reply(route):
        route.fetch()
        route.abort()

    open_review(tab, server)
    tab.route("**/say", drop_reply, times=1)
    press(tab, "1", message="may not be saved")
    press(tab, "1", message="That was recorded already.", label="barred")
    tab.route("**/say", drop_reply, times=1)
    press(tab, "f", message="may not be saved")
    tab.clock.run_for(POLL_INTERVAL_MS)
    press(tab, "", message="Saved. Diagnosis: barred.", diagnosis="recorded by you")
    expect(tab.locator("#outage")).to_be_hidden()
    expect(tab.locator("#colleagues")).to_be_hidden()
    assert len(server.read_log()) == 2


def test_missing_image_blocks_case_until_restored(tab, server, tmp_path):
    image = tmp_path / "images/ward/uncertain.png"
    moved_image = image.rename(tmp_path / "moved.png")
    open_review(tab, server)
    press(tab, "f", message="cannot be reviewed")
    assert server.read_log() == []
    moved_image.rename(image)
    tab.clock.run_for(POLL_INTERVAL_MS)
    expect(tab.locator("#image")).to_be_visible()
    press(tab, "f", message="Saved. ward/uncertain.png")


def test_filters_match_assessments_allow_shortcuts_and_survive_reload(tab, server):
    server.edit(CERTAIN_ROW, {"diagnosis": "cloud"})
    server.edit(INCOMPLETE_ROW, {"unassessable": True})
    open_review(tab, server)
    progress, label = tab.get_by_label("Done or not"), tab.locator("#labels")
    progress.focus()
    press(tab, "End", page="1 case", path="incomplete.png", queue="Cannot assess")
    press(tab, "d")
    expect(tab.get_by_role("dialog", name="Your diagnosis")).to_be_visible()
    press(tab, "Escape")
    expect(progress).to_have_value("unassessable")
    progress.select_option("mine")
    label.select_option("cloud")
    press(tab, "", path="certain.png", page="1 case")
    tab.reload()
    press(tab, "", path="certain.png", page="1 case")
    expect(label).to_have_value("cloud")
    press(tab, "/")
    tab.keyboard.insert_text("absent")
    tab.clock.run_for(200)
    press(tab, "", page="0 cases")
    press(tab, "Escape", page="1 case")
    expect(tab.locator("#search")).to_have_value("")


def test_open_case_is_unchanged_when_rows_are_reordered(tab, server, results, model, predictions):
    open_review(tab, server)
    tab.locator("#patient").fill("P1")
    low_confidence = replace(predictions["ward/uncertain.png"], confidence=0.43)
    write_scored_results(
        results, model, {"late.png": low_confidence, **dict(reversed(predictions.items()))}
    )
    press(tab, "Escape f", path="certain.png", queue="late.png")
    assert {change[1] for change in get_changes(server)} == {"ward/uncertain.png"}
    press(tab, "f", path="late.png", **{"confidence-warning": "more likely wrong than right"})


def test_reread_is_recorded_only_after_acceptance(tab, server, model, monkeypatch):
    (reread_prediction,) = predict_from_outputs(
        model, make_vlm_output(model.schema, SKY_CONCEPTS | {"colour": "light green", "bar": "yes"})
    )
    monkeypatch.setattr(
        server.session.model, "reread", lambda *_: reread_prediction
    )  # this model has no VLM
    open_review(tab, server)
    press(tab, "c r", **{"prompt-text": "Colour: blue → light green"})
    assert len(server.read_log()) == 1
    press(tab, "Enter", label="leaf")
    assert (server.read_log()[1]["action"], len(server.read_log()[1]["changes"])) == ("accept", 1)


def test_many_any_of_groups_fit_small_viewport(tab, start_server, cub_model, tmp_path):
    annotation = sample_annotation(cub_model.schema, random.Random(1)) | {"wing_color": ("grey",)}
    (gull,) = predict_from_outputs(cub_model, make_vlm_output(cub_model.schema, annotation))
    server = start_server(
        write_scored_results(tmp_path / "results.csv", cub_model, {"gull.png": gull})
    )
    tab.set_viewport_size({"width": 1280, "height": 650})
    open_review(tab, server, CERTAIN_ROW)
    tab.get_by_role("group", name="Wing color").get_by_role("button", name="brown").click()
    press(tab, "", label="wren", description="The wings are brown. The wings are grey.")
    press(tab, " ".join(["ArrowDown"] * 27))
    for visible in (".finding.current", "#label", "#accept", "#image"):
        expect(tab.locator(visible)).to_be_in_viewport(ratio=0.95)
    press(tab, "a", checked="28 of 28")


def test_count_values_use_their_digits_as_shortcuts(tab, start_server, tmp_path):
    def classify_shape(annotation):
        return "triangle" if annotation["intersections"] == "3" else "no triangle"

    lines = langcbm.load(
        make_model_directory(
            tmp_path,
            PACKAGE_DATA_DIRECTORY / "pipelines/presets/lines/concepts.yaml",
            classify_shape,
        )
    )
    (two,) = predict_from_outputs(lines, make_vlm_output(lines.schema, {"intersections": "2"}))
    open_review(
        tab, start_server(write_scored_results(tmp_path / "results.csv", lines, {"two.png": two}))
    )
    press(tab, "3", confidence="was no triangle")
    press(tab, "0", description="zero")
    press(tab, "d")
    submit_dialog(tab, "Your diagnosis", "tri")
    press(tab, "", message="two.png: triangle. Every case in this list is done.")
