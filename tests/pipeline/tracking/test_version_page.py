import json
from dataclasses import replace
from pathlib import Path

import pytest

from langcbm import LangCBMError
from langcbm.data.examples import read_examples, write_examples
from langcbm.files import PACKAGE_DATA_DIRECTORY
from langcbm.pipeline import paths
from langcbm.pipeline.tracking import version_page
from langcbm.pipeline.tracking.promotion import promote_version
from tests.evaluation.card.reading import plain


def set_card(**card):
    paths.PARAMS.write_text(json.dumps({"name": "cells", "card": card}))


def test_changed_card_settings_update_card_without_new_version(client, register_version, run_stage):
    promote_version("cells", register_version(0.8).version)
    registered = register_version(0.9)
    before = client.get_model_version("cells", "2")
    assert "The owner has not written one" in before.description
    assert "### By Site" in before.description

    promote_version("cells", 2)
    client.update_model_version("cells", "2", f"Agreed on Monday.\n{before.description}\nSigned.")
    set_card(intended_use="Sorting shapes.", subgroups=["sex"])
    run_stage("evaluate")
    assert register_version(0.9) == registered

    after = client.get_model_version("cells", "2").description
    [full_card] = Path("mlflow").glob(f"*/{before.run_id}/*/card.html")
    for text in (after, full_card.read_text()):
        assert text.count("Sorting shapes.") == text.count("not a certified medical device") == 1
        assert "By Sex" in text
        assert "By Site" not in text
        assert "Version 1 was the champion" in text
    assert after.startswith("Agreed on Monday.")
    assert after.endswith("Signed.")


def test_run_artifacts_hold_no_patient_id_or_image_path(register_version, tiny_images):
    register_version(0.9)
    [card] = Path("mlflow").rglob("card.html")
    files = [card, *card.parent.glob("evaluation/**/*.*"), Path("mlflow/mlflow.db")]

    assert {"cases.json", "evidence.json", "interventions.csv"} < {file.name for file in files}
    for file in files:
        assert b"MRN-" not in file.read_bytes()
        assert bytes(tiny_images.parent) not in file.read_bytes()


def test_description_is_truncated_to_server_limit(client, register_version, monkeypatch):
    monkeypatch.setattr(
        version_page, "_MAX_SQLITE_DESCRIPTION_LENGTH", version_page._MAX_SERVER_DESCRIPTION_LENGTH
    )
    set_card(intended_use="Long. " * 300)
    register_version(0.9)

    description = client.get_model_version("cells", "1").description
    assert 4000 < len(description) <= 5000
    assert "Only in the full card" in description
    assert "|Label accuracy|90.0% (85.0–95.0)|" in plain(description)


def test_evaluation_writes_intervention_curves_and_needs_no_test_split(
    project, client, register_version, run_stage
):
    metrics = json.loads((paths.EVALUATION / "metrics.json").read_text())
    header, first, *_, last = (paths.EVALUATION / "plots/interventions.csv").read_text().split()
    assert header == "corrections,random,guided"
    assert first == "0,{0},{0}".format(metrics["test.label_accuracy"])
    assert last == "3,{0},{0}".format(metrics["test.intervention.after_all"])

    examples = read_examples(paths.EXAMPLES)
    without_test_split = [replace(e, split="train") if e.split == "test" else e for e in examples]
    write_examples(without_test_split, paths.EXAMPLES)
    run_stage("evaluate")
    register_version(0.9)
    assert "test." not in (paths.EVALUATION / "metrics.json").read_text()
    assert "There is no test split" in client.get_model_version("cells", "1").description


def test_plan_stage_rejects_unknown_subgroup(project, run_stage):
    default_params = (PACKAGE_DATA_DIRECTORY / "params.yaml").read_text()
    paths.PARAMS.write_text(default_params.replace("subgroups: []", "subgroups: [sight]"))

    with pytest.raises(LangCBMError, match=r"card\.subgroups.*`sight`.*Site, Sex"):
        run_stage("plan")
    assert not paths.SFT_ENABLED.exists()
