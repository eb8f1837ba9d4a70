import pytest

from langcbm.errors import LangCBMError
from langcbm.hashing import hash_file
from langcbm.review.confirmed import read_confirmed_cases
from tests.review.reviewed import append_correction, write_minimal_results

NAMES = ["a.png", "=b.png", "c.png", "d.png"]


@pytest.fixture(params=["csv", "jsonl", "parquet"])
def results(request, tmp_path):
    for name in NAMES:
        (tmp_path / name).write_text(name)
    output_path, ids = tmp_path / f"results.{request.param}", {"site": ["007", "x", "y", "z"]}
    return write_minimal_results(output_path, tmp_path, NAMES, ood_names=NAMES[1:3], ids=ids)


def test_read_confirmed_cases_returns_only_reviewer_values(results, tmp_path):
    append_correction(results, "a.png", {"bar": "no", "spots": []}, patient="P1")
    append_correction(results, "a.png", {"bar": "yes"}, reviewer="reader 2")
    append_correction(results, "=b.png", diagnosis="sky")
    append_correction(results, "c.png", diagnosis="leaf", vouched=True)
    append_correction(results, "d.png", {"bar": "no"}, unassessable=True)
    corrected, ood, overridden = read_confirmed_cases(results, tmp_path)
    assert (corrected.label, corrected.concepts, corrected.patient) == (
        None,
        {"bar": "yes", "spots": ()},
        "P1",
    )
    assert (corrected.reviewers, corrected.ids, corrected.model_version) == (
        "reader 1; reader 2",
        {"site": "007"},
        "shapes/1",
    )
    assert (ood.image_path, ood.label, ood.concepts, ood.is_ood) == (
        tmp_path / "=b.png",
        "sky",
        {},
        True,
    )
    assert not overridden.is_ood


def test_confirmed_case_keeps_hash_of_reviewed_image(results, tmp_path):
    append_correction(results, "=b.png", diagnosis="sky")
    reviewed_hash = hash_file(tmp_path / "=b.png")
    (tmp_path / "=b.png").write_text("another image")
    write_minimal_results(results, tmp_path, NAMES)
    (case,) = read_confirmed_cases(results, tmp_path)
    assert (case.sha256, case.is_ood) == (reviewed_hash, True)


def test_read_confirmed_cases_requires_images_without_run_record(results):
    append_correction(results, "a.png", diagnosis="sky")
    with pytest.raises(LangCBMError, match="--images"):
        read_confirmed_cases(results)
