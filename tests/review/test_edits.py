import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import langcbm
from langcbm.bottleneck.classifier import encode_concept_features
from langcbm.deploy.batch.job import get_run_record_path
from langcbm.errors import LangCBMError
from langcbm.review.cases import ReviewSession
from tests.review.reviewed import append_correction
from tests.review.scored import write_scored_results
from tests.review.server import (
    CERTAIN_ROW,
    FAILED_ROW,
    INCOMPLETE_ROW,
    OOD_ROW,
    SKY_CONCEPTS,
    UNCERTAIN_ROW,
)


def test_correction_changes_label_and_is_appended_to_log(server, model, results):
    original, before = results.read_bytes(), server.case(UNCERTAIN_ROW)
    assert (before["label"], before["worth_checking"]) == ("sky", "bar")
    assert before["change"] == {"corrections": {"bar": "yes"}, "label": "barred"}
    after = server.edit(before, {"concept.bar": "yes"})
    assert (after["label"], after["first_label"], after["diagnosis"]) == ("barred", "sky", None)
    assert model.classify(after["description"])[0].label == "barred"
    assert (after["weights"][0]["group"], after["weights"][0]["value"]) == ("bar", "yes")
    (line,) = server.read_log()
    assert line["changes"] == [{"field": "concept.bar", "old": "no", "new": "yes"}]
    assert (line["who"], line["model_version"]) == ("reader 1", model.version)
    assert results.read_bytes() == original


def test_contributions_and_intercept_sum_to_relative_log_odds(server):
    case, classifier = server.case(CERTAIN_ROW), server.session.bottleneck.classifier
    log_probabilities = np.log(
        classifier.predict_probabilities(
            encode_concept_features([SKY_CONCEPTS], classifier.feature_names)
        )[0]
    )
    total = case["head_start"] + sum(weight["log_odds"] for weight in case["weights"])
    assert total == pytest.approx(
        log_probabilities.max() - np.sort(log_probabilities)[:-1].mean(), abs=1e-3
    )


def test_diagnosis_is_recorded_without_changing_label(server):
    assert server.edit(CERTAIN_ROW, {"diagnosis": " LEAF "})["diagnosis"] == "leaf"
    case = server.edit(CERTAIN_ROW, {"diagnosis": "cloud"})
    assert (case["label"], case["diagnosis"], case["finished_by"]) == ("sky", "cloud", "reader 1")
    case = server.edit(CERTAIN_ROW, {"unassessable": True})
    assert (case["diagnosis"], case["unassessable"]) == (None, True)
    assert server.undo(CERTAIN_ROW)["diagnosis"] == "cloud"


def test_undo_is_appended_and_limited_to_entries_of_same_reviewer(server):
    untouched = server.case(CERTAIN_ROW)
    server.edit(CERTAIN_ROW, {"concept.bar": "yes"})
    server.edit(CERTAIN_ROW, {"concept.bar": "yes"})  # changes nothing
    server.edit(CERTAIN_ROW, {"concept.colour": "light green"})
    server.edit(CERTAIN_ROW, {"patient": "P1"}, who="reader 2")
    assert server.undo(CERTAIN_ROW)["findings"]["colour"]["answer"] == "blue"
    case = server.undo(CERTAIN_ROW)
    assert (case["findings"], case["patient"]) == (untouched["findings"], "P1")
    lines = server.read_log()
    assert server.post(CERTAIN_ROW, "undo", target_id=lines[2]["id"]).status_code == 422
    assert server.post(CERTAIN_ROW, "undo", target_id=lines[0]["id"]).status_code == 200
    assert server.read_log() == lines
    assert [line["undoes"] for line in lines] == [None] * 3 + [lines[1]["id"], lines[0]["id"]]
    assert lines[-1]["changes"] == [{"field": "concept.bar", "old": "yes", "new": "no"}]


def test_edit_conflicts_with_unseen_entry_of_same_field(start_server, results):
    first_server, second_server = start_server(results), start_server(results)
    stale = second_server.case(CERTAIN_ROW)
    (entry,) = first_server.edit(CERTAIN_ROW, {"concept.bar": "yes"})["history"]
    conflict = second_server.post(stale, "say", said={"concept.bar": "no"}, who="reader 2")
    assert conflict.status_code == 409
    assert "reader 1 changed it" in conflict.json()["detail"]
    assert second_server.post(stale, "undo", target_id=entry["id"]).status_code == 409
    merged_case = second_server.edit(stale, {"concept.spots": []}, who="reader 2")
    assert [finding["by"] for finding in merged_case["findings"].values()] == [
        None,
        "reader 1",
        "reader 2",
    ]
    assert (
        second_server.edit(merged_case, {"concept.bar": "no"}, who="reader 2", replace=True)[
            "label"
        ]
        == "sky"
    )

    def set_patient(number):
        server = (first_server, second_server)[number % 2]
        return server.post(uncertain, "say", said={"patient": str(number)}).status_code

    uncertain = first_server.case(UNCERTAIN_ROW)
    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(set_patient, range(8))) == [200] + [409] * 7


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"diagnosis": "leaf"}, {"diagnosis": "sky"}),
        ({"diagnosis": "leaf"}, {"unassessable": True}),
        ({"unassessable": True}, {"diagnosis": "sky"}),
        ({"patient": "P1"}, {"patient": ""}),
        ({"concept.bar": "yes"}, {"concept.bar": None}),
    ],
)
def test_replacing_other_reviewers_value_requires_it_seen_and_confirmed(server, first, second):
    stale = server.case(CERTAIN_ROW)
    server.edit(CERTAIN_ROW, first, who="reader 2")
    assert server.post(stale, "say", said=second, replace=True).status_code == 409
    unconfirmed = server.post(CERTAIN_ROW, "say", said=second)
    assert unconfirmed.status_code == 428
    assert unconfirmed.json()["detail"].startswith("reader 2 recorded")
    assert len(server.read_log()) == 1
    assert len(server.edit(CERTAIN_ROW, second, replace=True)["history"]) == 2


def test_withdrawing_value_of_other_reviewer_requires_confirmation_after_agreeing(server):
    server.edit(CERTAIN_ROW, {"concept.bar": "yes"}, who="reader 2")
    server.edit(CERTAIN_ROW, {"concept.bar": "yes"})
    assert server.post(CERTAIN_ROW, "say", said={"concept.bar": None}).status_code == 428


def test_accepting_suggestion_conflicts_if_suggestion_changed(server):
    stale = server.case(CERTAIN_ROW)
    server.edit(CERTAIN_ROW, {"concept.bar": "yes"}, who="reader 2")
    for case, label in ((stale, "sky"), (stale, "barred"), (CERTAIN_ROW, "sky")):
        reply = server.post(case, "say", said={"diagnosis": label}, is_suggestion=True)
        assert reply.status_code == 409
    assert (
        server.edit(CERTAIN_ROW, {"diagnosis": "barred"}, is_suggestion=True)["diagnosis"]
        == "barred"
    )


def test_repeated_request_writes_one_entry(server):
    stale = server.case(CERTAIN_ROW)
    replies = [server.edit(stale, {"diagnosis": "sky"}, entry_id="0" * 16) for _ in range(2)]
    assert replies[0] == replies[1]
    assert len(server.read_log()) == 1


def test_assessment_is_rejected_without_image(server, tmp_path):
    (tmp_path / "images/certain.png").unlink()
    for values in ({"diagnosis": "sky"}, {"unassessable": True}):
        assert server.post(CERTAIN_ROW, "say", said=values).status_code == 404
    assert server.read_log() == []


def test_server_reloads_results_with_added_removed_and_reordered_rows(
    server, results, model, predictions, tmp_path
):
    unchanged, changed = (
        server.edit(CERTAIN_ROW, {"patient": "P1"}),
        server.edit(UNCERTAIN_ROW, {"patient": "P2"}),
    )
    Image.new("RGB", (8, 8)).save(tmp_path / "images/ward/uncertain.png")
    write_scored_results(
        results,
        model,
        {"late.png": predictions["certain.png"], **dict(reversed(predictions.items()))},
    )

    after = server.edit(unchanged, {"diagnosis": "leaf"})
    assert (after["path"], after["patient"]) == ("certain.png", "P1")
    assert server.post(changed, "say", said={"diagnosis": "leaf"}).status_code == 410
    assert [line["path"] for line in server.read_log()] == [
        "certain.png",
        "ward/uncertain.png",
        "certain.png",
    ]
    progress = {item["path"]: item["progress"] for item in server.query_queue()["items"]}
    assert {path: value for path, value in progress.items() if value} == {"certain.png": "finished"}
    assert "late.png" in progress
    assert "late.png" in server.client.get("/api/export").text

    write_scored_results(results, model, {})
    reply = server.client.post("/api/queue", json={}).json()
    assert (reply["page"]["matching"], "no image was scored" in reply["warning"]) == (6, True)
    assert server.edit(after, {"patient": "P3"})["patient"] == "P3"


def test_ood_label_is_withheld_until_override(server):
    server.edit(OOD_ROW, {"concept.bar": "yes", "concept.colour": "blue", "concept.spots": []})
    server.post(OOD_ROW, "sentence", text="It has a red spot.")
    reply = server.post(OOD_ROW, "say", said={"diagnosis": "cloud"})
    assert (reply.json()["withheld"], reply.json()["weights"]) == (True, [])
    assert "barred" not in reply.text + str(server.query_queue())
    assert server.edit(OOD_ROW, {"vouched": True})["label"] == "barred"
    assert "barred" not in str(server.undo(OOD_ROW))


def test_incomplete_description_gets_label_once_completed(server):
    case = server.edit(INCOMPLETE_ROW, {"concept.colour": "light green"})
    assert (case["label"], case["worth_checking"]) == (None, "bar")
    assert server.edit(INCOMPLETE_ROW, {"concept.bar": "no"})["label"] == "leaf"
    assert server.edit(INCOMPLETE_ROW, {"concept.bar": None})["label"] is None


def test_invalid_edits_are_rejected_and_write_nothing(server):
    for row, body, code in [
        (FAILED_ROW, {"said": {"diagnosis": "sky"}}, 422),
        (CERTAIN_ROW, {"said": {"concept.bar": "maybe"}}, 422),
        (CERTAIN_ROW, {"said": {"concept.size": "big"}}, 422),
        (CERTAIN_ROW, {"said": {"concept.bar": True}}, 422),
        (CERTAIN_ROW, {"said": {"label": "leaf"}}, 422),
        (CERTAIN_ROW, {"said": {"vouched": True}}, 422),
        (OOD_ROW, {"said": {"vouched": "no"}}, 422),
        (CERTAIN_ROW, {"said": {"diagnosis": "sky", "unassessable": True}}, 422),
        (CERTAIN_ROW, {"said": {"patient": "\ud800"}}, 422),
        (CERTAIN_ROW, {"said": {"patient": "x" * 501}}, 413),
        (CERTAIN_ROW, {"said": {"patient": "P"}, "who": " "}, 422),
        (CERTAIN_ROW, {"said": {"patient": "P"}, "model_hash": "another"}, 409),
    ]:
        assert server.post(row, "say", **body).status_code == code, body
    assert server.read_log() == []


def test_sentence_sets_matched_concepts_and_reports_unmatched_text(server):
    def parse_sentence(text):
        parsed = server.post(CERTAIN_ROW, "sentence", text=text).json()["understanding"]
        return {part: content for part, content in parsed.items() if content}

    assert parse_sentence("It rains") == {"unplaced": ["It rains"]}
    assert parse_sentence("It has a bar. It has no bar.") == {"contradicted": ["bar"]}
    assert parse_sentence("The ground is not blue.") == {"undecided": ["colour"]}
    assert parse_sentence("") == {}
    assert server.read_log() == []
    assert parse_sentence("It has no red spot.") == {"concepts": {"spots": []}}
    assert parse_sentence("it has a bar. Hm.") == {"concepts": {"bar": "yes"}, "unplaced": ["Hm."]}
    assert server.case(CERTAIN_ROW)["label"] == "barred"


def test_corrections_follow_image_hash_after_rescoring(
    start_server, results, model, predictions, tmp_path
):
    append_correction(results, "certain.png", {"bar": "yes", "gone": "x"})
    append_correction(results, "ward/uncertain.png", {"bar": "yes"})
    stale = start_server(results).case(CERTAIN_ROW)
    Image.new("RGB", (8, 8)).save(tmp_path / "images/ward/uncertain.png")
    directory = shutil.copytree(model.bundle.directory, tmp_path / "newer")
    model.bundle.manifest.model_copy(update={"data_hash": "2"}).write_json(directory / "model.json")
    server = start_server(
        write_scored_results(results, langcbm.load(directory), dict(reversed(predictions.items())))
    )

    unchanged, changed = server.case(4), server.case(3)
    assert (unchanged["path"], unchanged["label"]) == ("certain.png", "barred")
    assert unchanged["history"][0]["model_version"] == model.version != unchanged["model_version"]
    assert (changed["path"], changed["label"], changed["history"]) == (
        "ward/uncertain.png",
        "sky",
        [],
    )
    absent, unknown = server.get("setup")["warnings"]
    assert "ward/uncertain.png" in absent
    assert "gone" in unknown
    assert server.post(stale, "say", said={"patient": "P1"}).status_code == 409
    assert len(server.read_log()) == 2
    with pytest.raises(LangCBMError, match="Name the one that scored"):
        ReviewSession.open(results, str(model.bundle.directory))
    get_run_record_path(results).unlink()
    with pytest.raises(LangCBMError, match="has rows of model_hash"):
        ReviewSession.open(results, str(model.bundle.directory))


def test_undo_keeps_later_diagnosis_of_other_reviewer(server):
    server.edit(CERTAIN_ROW, {"unassessable": True})
    server.edit(CERTAIN_ROW, {"diagnosis": "sky"})
    server.edit(CERTAIN_ROW, {"diagnosis": "leaf"}, who="reader 2", replace=True)
    server.undo(CERTAIN_ROW)
    assert server.session.get_case(CERTAIN_ROW).review_state.values == {"diagnosis": "leaf"}
