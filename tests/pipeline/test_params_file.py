import pytest

from langcbm.pipeline.params_file import ParamsFiles, merge_params


def test_merge_params_merges_by_key_and_keeps_comments(tmp_path):
    (tmp_path / "root").write_text(
        "# Top\n\nname: a # why\n\ndata:\n  train: 8\n\nimage:\n  size: 128 # px\n  crop: null\n"
    )
    (tmp_path / "preset").write_text("data:\n  source: b\nimage:\n  crop: 0.6 # the cell\n")
    assert merge_params([tmp_path / "root", tmp_path / "preset"], {"name": "007"}) == (
        "# Top\n\nname: '007' # why\n\ndata:\n  source: b\n\n"
        "image:\n  size: 128 # px\n  crop: 0.6 # the cell\n"
    )


def test_move_study_sections_moves_their_comments_too():
    block = "# Above\nstudies: # beside\n  seeds: [3]\n\n# Inside\n  reread_images: 9 # last"
    files, sections = ParamsFiles(
        f"name: 007\n\n{block}\n\n# The gate\ngate: {{}}\nclip: {{names: {{a: b}}}}"
    ).move_study_sections()
    assert sections == ["studies", "clip"]
    assert files.main == "name: 007\n\n# The gate\ngate: {}\n"
    assert files.studies.endswith(f"\n\n{block}\n\nclip: {{names: {{a: b}}}}\n")


@pytest.mark.parametrize(
    "files",
    [
        ParamsFiles("sft: {seed: &seed 4}\nstudies:\n  seeds: [*seed]\n"),
        ParamsFiles('{"studies": {"seeds": [4]}}'),
        ParamsFiles("studies:\n  seeds: [4]\n", "studies:\n  seeds: [5]\n"),
    ],
    ids=["anchor", "flow style", "different values"],
)
def test_move_study_sections_leaves_text_whose_values_would_change(files):
    assert files.move_study_sections() == (files, [])


def test_add_absent_settings_inserts_commented_defaults_that_change_no_value():
    main = "vlm:\n  base: other\nlora: {rank: 2}\nclassifier:\n    c: 3 # tuned\n"
    files, names = ParamsFiles(main).add_absent_settings()
    assert "    c: 3 # tuned\n    fit_on: corrected # predictions" in files.main
    assert "\nlora: {rank: 2}\n" in files.main
    assert {"classifier.fit_on", "vlm.prompt", "gate", "studies"} <= set(names)
    assert not {"name", "data", "vlm.revision"} & set(names)
    assert ("\nstudies:" in files.main, "\nstudies:" in files.studies) == (False, True)
    assert files.add_absent_settings() == (files, [])
