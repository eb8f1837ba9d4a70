"""From a review to the prepared examples, with DVC stubbed. See also test_with_dvc.py."""

import json
import os
import shutil
from itertools import count

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from langcbm.cli import app
from langcbm.data.checks.audit import CheckSettings, run_checks
from langcbm.data.examples import UNLABELLED
from langcbm.data.targets import TargetSettings, verbalize_examples
from langcbm.errors import LangCBMError
from langcbm.files import commit_path
from langcbm.hashing import hash_files
from langcbm.pipeline import case_store
from langcbm.pipeline.learn import import_reviewed_cases
from langcbm.review.corrections import get_corrections_path
from tests.dicom_files import make_dicom
from tests.pipeline.learn.reviewed_project import ReviewFixture, make_image, run_prepare
from tests.tiny import SCHEMA


@pytest.fixture(autouse=True)
def stub_dvc(monkeypatch):
    monkeypatch.setattr(case_store, "track_with_dvc", lambda *_: None)
    monkeypatch.setattr(case_store, "find_uncommitted_files", lambda *_: [])


def get_confirmed_annotations(project):
    return [(e.label, e.annotation) for e in run_prepare(project) if e.confirmed]


def format_summary(summary):
    return "\n".join(summary.format_lines())


def replace_text(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def test_learn_imports_only_reviewer_values(review, project, monkeypatch):
    before = run_prepare(project)
    values = {
        "both.png": {"colour": "light blue", "diagnosis": "SKY"},
        "concepts.png": {"spots": ()},
        "label.png": {"diagnosis": "barred"},
        "nothing.png": {},
    }
    for seed, (name, fields) in enumerate(values.items(), 100):
        review.add(name, make_image(seed))
        review.correct(name, patient="new", **fields)
    assert review.learn().format_lines() == ["Added: 3", "Run `dvc repro` to retrain."]
    shutil.rmtree(review.directory)

    after = run_prepare(project)
    assert after[: len(before)] == before
    assert [(e.split, e.label, e.annotation) for e in after[len(before) :]] == [
        ("train", "sky", {"colour": "light blue"}),
        ("train", UNLABELLED, {"spots": ()}),
        ("train", "barred", {}),
    ]
    monkeypatch.chdir(project)
    targets = verbalize_examples(after, SCHEMA, TargetSettings(epochs=1))
    audit = run_checks(SCHEMA, after, targets, CheckSettings(), fixed_order=False)
    assert not audit.filter_checks("failed")
    assert list(audit.prevalences[0].counts) == ["barred", "sky"]


def test_learn_skips_held_out_images_and_patients(review, project):
    review.add("renamed.bmp", Image.open(project / "data/12.png"))
    review.add("as DICOM", make_dicom(np.asarray(Image.open(project / "data/19.png"))))
    review.add("zeros lost.png", make_image(100))
    for name, patient in {"renamed.bmp": "a", "as DICOM": "b", "zeros lost.png": " 17.0"}.items():
        review.correct(name, bar="yes", patient=patient)
    assert review.learn().format_lines() == [
        "Added: 0",
        "Skipped: 3",
        "  as DICOM: the same picture is in the test split.",
        "  renamed.bmp: the same picture is in the validation split.",
        "  zeros lost.png: the same patient is in the test split.",
    ]
    assert not (project / "data/confirmed").exists()


@pytest.mark.parametrize(("seed", "patient"), [(100, "another"), (101, "NEW")])
def test_prepare_drops_case_when_held_out_row_is_added_later(review, project, seed, patient):
    review.add("a.png", make_image(100))
    review.correct("a.png", bar="yes", patient="new")
    review.learn()
    assert get_confirmed_annotations(project)
    make_image(seed).save(project / "data/late.tif")
    with (project / "data/labels.csv").open("a") as table:
        table.write(f"late.tif,sky,test,{patient},blue,no,none\n")
    examples = run_prepare(project)
    assert not any(example.confirmed for example in examples)
    assert (examples[-1].split, examples[-1].annotation["bar"]) == ("test", "no")
    assert "is in the test split" in (project / "outputs/prepared/notes.json").read_text()


def test_learn_updates_training_row_without_patient_id(review, project):
    before = run_prepare(project)
    review.add("again.bmp", Image.open(project / "data/0.png"))
    review.correct("again.bmp", bar="yes")
    review.learn()
    row, *others = run_prepare(project)
    assert others == before[1:]
    assert (row.label, row.confirmed) == ("sky", True)
    assert row.annotation == {"colour": "blue", "bar": "yes", "spots": ()}


def test_learn_requires_patient_id_from_table_or_manifest(review, project):
    for seed, name in enumerate(["a.png", "b.png", "c.png", "d.png"], 100):
        review.add(name, make_image(seed), mrn={"b.png": "B-1", "d.png": "D-1"}.get(name, ""))
        review.correct(name, bar="yes")
    summary = review.learn()
    assert summary.get_paths("Refused") == ["a.png", "c.png"]
    assert "no patient id" in format_summary(summary)

    ids = review.directory / "ids.csv"
    ids.write_text("Patients;\nPath;Patient ID\n.\\a.png;A-1\n\nc.png;016\nd.png;D-2\n")
    summary = review.learn(patients=ids)
    outcomes = [summary.get_paths(name) for name in ("Added", "Unchanged", "Skipped", "Refused")]
    assert outcomes == [["a.png"], ["b.png"], ["c.png"], ["d.png"]]
    assert "disagree" in format_summary(summary)
    assert len(get_confirmed_annotations(project)) == 2
    assert "a.png" in review.learn().get_paths("Unchanged")


def test_learn_drops_undone_patient_id(review, project):
    review.add("a.png", make_image(100))
    review.correct("a.png", bar="yes")
    typed = review.correct("a.png", patient="slip")
    review.learn()
    review.undo(typed)
    assert review.learn().get_paths("Refused") == ["a.png"]
    assert not get_confirmed_annotations(project)


def test_learn_uses_dicom_ids_on_request_and_never_stores_them(review, project):
    for seed, patient in {100: "018", 101: "Zq-4711"}.items():
        review.add(f"IM{seed}", make_dicom(np.asarray(make_image(seed)), PatientID=patient))
        review.correct(f"IM{seed}", bar="yes")
    assert review.learn().get_paths("Refused") == ["IM100", "IM101"]
    summary = review.learn(dicom_patients=True)
    assert (summary.get_paths("Skipped"), summary.get_paths("Added")) == (["IM100"], ["IM101"])
    written = repr(run_prepare(project)) + format_summary(summary)
    written += (project / "data/confirmed/cases.json").read_text()
    assert "zq-4711" not in written.lower()

    (project / "data/3.png").write_bytes(make_dicom(PatientID="not the column's"))
    with pytest.raises(LangCBMError, match=r"labels\.csv row 5.*differ"):
        review.learn(dicom_patients=True)


def test_learn_is_idempotent_and_later_entries_replace_earlier(review, project):
    review.add("a.png", make_image(100))
    first = review.correct("a.png", bar="yes", patient="p")
    review.learn()
    files, old_copy = (
        hash_files(project / "data"),
        get_corrections_path(review.results).read_bytes(),
    )
    assert review.learn().format_lines() == ["Added: 0", "Unchanged: 1"]
    assert hash_files(project / "data") == files

    (review.directory / "a.png").unlink()
    second = review.correct("a.png", bar="no", diagnosis="sky")
    assert review.learn().get_paths("Updated") == ["a.png"]
    assert get_confirmed_annotations(project) == [("sky", {"bar": "no"})]

    backup = shutil.copytree(review.directory, review.directory.with_name("backup"))
    get_corrections_path(backup / "results.csv").write_bytes(old_copy)
    assert not import_reviewed_cases(backup / "results.csv", project, images=backup).has_changes

    review.undo(second)
    review.learn()
    assert get_confirmed_annotations(project) == [(UNLABELLED, {"bar": "yes"})]
    review.undo(first)
    assert review.learn().get_paths("Withdrawn") == ["a.png"]
    assert not get_confirmed_annotations(project)
    assert not any((project / "data/confirmed/images").iterdir())
    make_image(100).save(backup / "a.png")
    assert not import_reviewed_cases(backup / "results.csv", project, images=backup).has_changes


def test_two_reviews_of_one_image_produce_one_example(review, project, tmp_path):
    later = ReviewFixture(tmp_path / "later", project)
    for each_review in (review, later):
        each_review.add("a.png", make_image(100))
    review.correct("a.png", bar="yes", colour="blue", patient="p")
    entry = later.correct("a.png", bar="no", patient="p")
    later.learn()
    review.learn()
    assert get_confirmed_annotations(project) == [(UNLABELLED, {"bar": "no", "colour": "blue"})]
    later.undo(entry)
    later.learn()
    assert get_confirmed_annotations(project) == [(UNLABELLED, {"bar": "yes", "colour": "blue"})]


def test_learn_rejects_ood_changed_and_missing_images(review):
    for seed, name in enumerate(["foreign.png", "changed.png", "gone.png"], 100):
        review.add(name, make_image(seed), is_ood=name == "foreign.png")
        review.correct(name, bar="yes", patient="p")
    make_image(200).save(review.directory / "changed.png")
    (review.directory / "gone.png").unlink()
    text = format_summary(review.learn())
    assert all(
        reason in text for reason in ("Refused: 3", "vouched", "has changed", "No such file")
    )
    override_entry = review.correct("foreign.png", vouched=True)
    assert review.learn().get_paths("Added") == ["foreign.png"]
    review.undo(override_entry)
    assert review.learn().get_paths("Withdrawn") == ["foreign.png"]


def test_schema_mismatch_is_reported_and_stored_but_not_trained_on(review, project, capsys):
    review.add("a.png", make_image(100))
    review.add("b.png", make_image(101))
    review.correct("a.png", colour="light green", bar="no", patient="p")
    review.correct("b.png", diagnosis="something else", patient="p")
    assert "b.png: 'something else' is not a class" in format_summary(review.learn())

    replace_text(project / "concepts.yaml", "light green", "mint")
    assert get_confirmed_annotations(project) == [(UNLABELLED, {"bar": "no"})]
    expected_warning = (
        "concepts.yaml has changed since the review. colour has no value 'light green'"
    )
    assert expected_warning in capsys.readouterr().out
    assert expected_warning in format_summary(review.learn())
    replace_text(project / "data/confirmed/cases.json", "light green", "mint")
    assert get_confirmed_annotations(project) == [(UNLABELLED, {"bar": "no", "colour": "mint"})]


def test_kill_at_any_write_leaves_old_or_new_cases(review, project, monkeypatch):
    class KilledError(Exception): ...

    def kill_at(moment):
        """Return a `commit_path` that raises before (even `moment`) or after (odd) a commit."""
        moments = count()

        def commit_or_kill(temporary_path, path):
            if next(moments) == moment:
                raise KilledError
            commit_path(temporary_path, path)
            if next(moments) == moment:
                raise KilledError

        return commit_or_kill

    for seed in (100, 101, 102):
        review.add(f"{seed}.png", make_image(seed))
    entry = review.correct("100.png", bar="yes", patient="p")
    review.learn()
    review.undo(entry)
    for name in ("101.png", "102.png"):
        review.correct(name, bar="no", patient="p")
    old, new = [(UNLABELLED, {"bar": "yes"})], [(UNLABELLED, {"bar": "no"})] * 2
    initial_data = shutil.copytree(project / "data", project.with_name("start"))
    for moment in range(8):
        shutil.rmtree(project / "data")
        shutil.copytree(initial_data, project / "data")
        with monkeypatch.context() as patch:
            patch.setattr(case_store, "commit_path", kill_at(moment))
            with pytest.raises(KilledError):
                review.learn()
        assert get_confirmed_annotations(project) == (old if moment < 7 else new)
        review.learn()
        cases = json.loads((project / "data/confirmed/cases.json").read_text())["cases"]
        assert len(cases) == len(list((project / "data/confirmed/images").iterdir())) == 2


def test_learn_errors_name_fix_for_missing_files(review, project, tmp_path):
    review.add("a.png", make_image(100))
    with pytest.raises(LangCBMError, match="Nobody has reviewed"):
        review.learn()
    with pytest.raises(LangCBMError, match="--project"):
        import_reviewed_cases(review.results, tmp_path)
    review.correct("a.png", bar="yes", patient="p")
    shutil.rmtree(project / "data")
    with pytest.raises(LangCBMError, match="dvc pull"):
        review.learn()
    shutil.rmtree(project / "outputs")
    with pytest.raises(LangCBMError, match="dvc repro prepare"):
        review.learn()


@pytest.mark.parametrize(("umask", "expected_mode"), [("", 0o700), ("007", 0o770)])
def test_learn_restricts_world_readable_project(review, project, monkeypatch, umask, expected_mode):
    monkeypatch.setenv("LANGCBM_UMASK", umask)
    project.chmod(0o775)
    review.add("a.png", make_image(100))
    review.correct("a.png", bar="yes", patient="p")
    options = ["--project", str(project), "--images", str(review.directory)]
    output = CliRunner().invoke(app, ["learn", str(review.results), *options]).output
    assert f"from 775 to {expected_mode:o}" in output
    assert project.stat().st_mode & 0o777 == expected_mode
    modes = {path.stat().st_mode & 0o777 for path in (project / "data/confirmed").rglob("*")}
    assert modes == {expected_mode, expected_mode & 0o666}


def test_learn_rejects_world_readable_project_of_another_owner(review, project, monkeypatch):
    review.add("a.png", make_image(100))
    review.correct("a.png", bar="yes", patient="p")
    monkeypatch.setattr(os, "geteuid", lambda: project.stat().st_uid + 1)
    project.chmod(0o775)
    with pytest.raises(LangCBMError, match="chmod o-rwx"):
        review.learn()
    assert not (project / "data/confirmed").exists()
    project.chmod(0o770)
    assert review.learn().get_paths("Added") == ["a.png"]
    assert project.stat().st_mode & 0o777 == 0o770
