import pytest

from langcbm.concepts.schema import Schema
from langcbm.data.confirmed import StoredCases
from langcbm.data.splits import StoredSplits
from langcbm.errors import LangCBMError
from langcbm.serialization import STUDY_PARAMS_PATH, read_params, read_yaml
from langcbm.training.settings import GrpoSettings, TrainingSettings


def chain_aliases(template, count):
    lines = (f"k{n}: &k{n} {template.replace('*', f'*k{n - 1}')}" for n in range(1, count))
    return "\n".join(["k0: &k0 {a: b}", *lines])


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: " + "[" * 5000 + "]" * 5000, "line 1: nesting is deeper than the limit of 50"),
        ("".join(f"{' ' * n}a:\n" for n in range(600)), "line 50: nesting is deeper"),
        (chain_aliases("[*]", 600), "nesting is deeper"),
        (chain_aliases("[*, *, *, *, *, *]", 20), "limit of 1,000,000 characters"),
        (chain_aliases("{<<: [*, *, *, *, *, *]}", 20), "limit of 1,000,000 characters"),
        (f"a: &a {'x' * 10_000}\nb: [{'*a, ' * 200}]", "line 2: aliases expand"),
        ("a: &a [*a]", r"the alias \*a is inside its own anchor"),
        ("? [[a]]\n: b", "Cannot read"),
    ],
    ids=["flow", "block", "deep aliases", "aliases", "merges", "long scalar", "cycle", "list key"],
)
def test_read_yaml_rejects_document_over_a_limit(tmp_path, text, message, as_text):
    (tmp_path / "file.yaml").write_text(text)
    with pytest.raises(LangCBMError, match=message):
        read_yaml(tmp_path / "file.yaml", as_text=as_text)


def test_read_yaml_accepts_aliases_and_merge_keys(tmp_path):
    path = tmp_path / "file.yaml"
    path.write_text("sft: &shared {seed: 1, rank: 2}\ngrpo: {<<: *shared, rank: 4}")
    assert read_yaml(path)["grpo"] == {"seed": 1, "rank": 4}
    path.write_text(
        "groups:\n"
        "  wing: {template: 'The wing is {value}.', values: &colours [red, blue]}\n"
        "  tail: {template: 'The tail is {value}.', values: *colours}\n"
    )
    assert list(Schema.load(path).groups["tail"].values) == ["red", "blue"]


@pytest.mark.parametrize("model_class", [StoredSplits, StoredCases])
def test_read_json_rejects_deep_nesting(tmp_path, model_class):
    (tmp_path / "file.json").write_text('{"format_version": ' + "[" * 100_000)
    with pytest.raises(LangCBMError, match=r"file\.json: .*nesting limit of 200 levels"):
        model_class.read_json(tmp_path / "file.json")


def test_parse_error_lists_at_most_20_problems():
    with pytest.raises(LangCBMError, match=r"key19: unknown key; and 980 more$"):
        StoredCases.parse({f"key{n}": 0 for n in range(1000)}, "cases.json")


def test_from_params_applies_defaults_to_absent_settings_and_sections(tmp_path):
    path = tmp_path / "params.yaml"
    path.write_text("grpo: {seed: 7, max_images: null}\ntraining:\nour_stage: {a: 1}")
    grpo = GrpoSettings.from_params("grpo", path)
    assert (grpo.seed, grpo.max_images, grpo.generations) == (7, None, 4)
    assert TrainingSettings.from_params("training", path).mode == "sft"
    params = read_params(path)
    assert (params["lora"]["rank"], params["our_stage"]) == (16, {"a": 1})
    assert not params.keys() & {"name", "data"}


def test_read_params_layers_main_file_over_study_file(tmp_path):
    (tmp_path / STUDY_PARAMS_PATH).parent.mkdir(parents=True)
    (tmp_path / STUDY_PARAMS_PATH).write_text("studies: {seeds: [1], images: {train: 2, test: 3}}")
    (tmp_path / "params.yaml").write_text("studies: {images: {test: 4}}")
    studies = read_params(tmp_path / "params.yaml")["studies"]
    assert studies["seeds"] == [1]
    assert studies["images"] == {"train": 2, "validation": 400, "test": 4}


def test_read_params_omits_defaults_of_another_model_or_source(tmp_path):
    (path := tmp_path / "params.yaml").write_text("judge: {model: a/b}\ndata: {source: wbcatt}")
    params = read_params(path)
    assert ("revision" in params["judge"], "revision" in params["vlm"]) == (False, True)
    assert params["data"] == {"source": "wbcatt"}


def test_read_params_rejects_misspelled_section(tmp_path):
    (path := tmp_path / "params.yaml").write_text("clasifier: {c: 3}")
    with pytest.raises(LangCBMError, match=r"unknown section `clasifier`\. Did you mean `classif"):
        read_params(path)
