import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from langcbm import LangCBMError
from langcbm.bottleneck.distilled import ENCODER_FILENAME
from langcbm.bottleneck.extractor import EXTRACTOR_CONFIG_FILENAME, FreeFormConfig, open_extractor
from langcbm.bottleneck.judge.settings import JudgeSettings
from langcbm.concepts.schema import Schema
from langcbm.files import PACKAGE_DATA_DIRECTORY
from langcbm.hashing import hash_files
from langcbm.training.distillation.build import build_extractor
from langcbm.training.settings import ExtractorSettings
from tests.tiny import SCHEMA, SCHEMA_FILE
from tests.tiny_encoder import make_encoder

BLUE = SCHEMA.concepts[0]
# Only what a tiny encoder learns in seconds, which leaves out hedges.
EXPECTED_CLAIMS = {
    "The ground does not look navy.": {("colour=blue", False)},
    "There is no bar.": {("bar=no", True)},
    "The spot is red.": {("spots=red", True)},
    "The ground is xxab.": {("colour=blue", True)},  # known only from the judge
}
UNMATCHED = [
    "The ground is xxcd.",
    "The ground is red.",
    "The ground is blue?",
    "Thank you.",
    "The ground is navy" + " ," * 70,
    "The ground is navy" + "." * 10**6 + "x",
    "",
    "\ud800",
]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return str(make_encoder(tmp_path_factory.mktemp("encoder")))


@pytest.fixture(scope="module")
def extractor_directory(encoder, tmp_path_factory):
    extractor_directory = tmp_path_factory.mktemp("distilled") / "extractor"
    settings = ExtractorSettings(encoder=encoder, steps=350, learning_rate=0.004, threshold=0.5)
    build_extractor(SCHEMA, settings, extractor_directory, {"The ground is xxab.": ((BLUE, True),)})
    return extractor_directory


def get_claims_by_name(claims):
    return {
        text: {(c.name, is_affirmed) for c, is_affirmed in text_claims}
        for text, text_claims in claims.items()
        if text_claims
    }


def test_distilled_extractor_matches_paraphrases_and_nothing_else(extractor_directory):
    assert (
        get_claims_by_name(
            open_extractor(extractor_directory, SCHEMA).match_statements(
                [*EXPECTED_CLAIMS, *UNMATCHED]
            )
        )
        == EXPECTED_CLAIMS
    )


def test_distilled_extractor_ignores_threads_and_schema_order(extractor_directory):
    extractor = open_extractor(
        extractor_directory, Schema(groups=dict(reversed(SCHEMA.groups.items())))
    )
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(
            lambda text: get_claims_by_name(extractor.match_statements([text])),
            [*EXPECTED_CLAIMS] * 3,
        )
    assert list(results) == [{text: claims} for text, claims in EXPECTED_CLAIMS.items()] * 3


def test_exact_sentences_do_not_load_encoder(extractor_directory, tmp_path):
    copy = shutil.copytree(
        extractor_directory, tmp_path / "copy", ignore=shutil.ignore_patterns(ENCODER_FILENAME)
    )
    extractor = open_extractor(copy, SCHEMA)
    assert extractor.extract(["It has a bar."])[0].concepts == {"bar": "yes"}
    with pytest.raises(FileNotFoundError):
        extractor.extract(["There is no bar."])


def test_distilled_extractor_runs_without_torch(extractor_directory):
    script = f"""
import sys
from pathlib import Path
from langcbm.bottleneck.extractor import open_extractor
from langcbm.concepts.schema import Schema
schema = Schema.load(Path({str(SCHEMA_FILE)!r}))
extractor = open_extractor(Path({str(extractor_directory)!r}), schema)
assert extractor.extract(["There is no bar."])[0].concepts == {{"bar": "no"}}
assert not {{"torch", "transformers", "onnx"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_build_extractor_is_deterministic_for_seed(encoder, tmp_path):
    for name, seed in {"first": 0, "again": 0, "other": 1}.items():
        settings = ExtractorSettings(encoder=encoder, layers=1, steps=2, seed=seed)
        build_extractor(SCHEMA, settings, tmp_path / name)
    first, again, other = (hash_files(tmp_path / name) for name in ("first", "again", "other"))
    assert first == again != other


def test_matching_extractor_leaves_paraphrase_unmatched(tmp_path):
    build_extractor(SCHEMA, ExtractorSettings(kind="matching"), tmp_path / "extractor")
    (extraction,) = open_extractor(tmp_path / "extractor", SCHEMA).extract(
        ["It has a bar. A bar is there."]
    )
    assert (extraction.concepts, extraction.unmatched) == ({"bar": "yes"}, ("A bar is there.",))


def test_judge_extractor_loads_judge_only_for_paraphrases(tmp_path):
    judge, output_directory = JudgeSettings(model="no such judge"), tmp_path / "extractor"
    build_extractor(SCHEMA, ExtractorSettings(kind="judge"), output_directory, judge=judge)
    assert FreeFormConfig.read_json(output_directory / EXTRACTOR_CONFIG_FILENAME).placer == judge
    extractor = open_extractor(output_directory, SCHEMA)
    assert extractor.extract(["It has a bar."])[0].concepts == {"bar": "yes"}
    with pytest.raises(LangCBMError, match="no such judge"):
        extractor.extract(["A bar is there."])


def test_extractor_settings_defaults_match_params_yaml():
    assert (
        ExtractorSettings.from_params("extractor", PACKAGE_DATA_DIRECTORY / "params.yaml")
        == ExtractorSettings()
    )


def test_build_extractor_rejects_unusable_encoder(tmp_path):
    with pytest.raises(LangCBMError, match="neither a directory nor"):
        ExtractorSettings(encoder="MiniLM").resolve_encoder_directory()
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(LangCBMError, match="must be a BERT model"):
        build_extractor(SCHEMA, ExtractorSettings(encoder=str(tmp_path)), tmp_path / "extractor")
