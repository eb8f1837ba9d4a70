from functools import cache

import pytest
from ruamel.yaml import YAML

from langcbm.bottleneck.abstention import AbstentionSettings
from langcbm.bottleneck.judge.settings import JudgeSettings
from langcbm.data.checks.audit import CheckSettings
from langcbm.data.sources import read_data_settings
from langcbm.data.targets import TargetSettings
from langcbm.evaluation.card.subgroups import CardSettings
from langcbm.files import PACKAGE_DATA_DIRECTORY
from langcbm.pipeline import presets
from langcbm.pipeline.params_file import merge_params
from langcbm.research.baselines.settings import BaselineSettings, ClipSettings
from langcbm.research.studies.settings import StudySettings
from langcbm.scoring.gate import GateSettings
from langcbm.serialization import PARAMS_PATH, STUDY_PARAMS_PATH, read_yaml
from langcbm.training.classifier import ClassifierSettings
from langcbm.training.descriptions import DescribeSettings
from langcbm.training.settings import ExtractorSettings, GrpoSettings, TrainingSettings
from langcbm.training.sft.config import SftRunConfig

PROJECTS = (*presets.PRESET_NAMES, None)
SECTIONS = {
    **{name: field.annotation for name, field in SftRunConfig.model_fields.items()},
    "targets": TargetSettings,
    "training": TrainingSettings,
    "grpo": GrpoSettings,
    "judge": JudgeSettings,
    "extractor": ExtractorSettings,
    "describe": DescribeSettings,
    "classifier": ClassifierSettings,
    "abstention": AbstentionSettings,
    "checks": CheckSettings,
    "card": CardSettings,
    "gate": GateSettings,
    "baselines": BaselineSettings,
    "clip": ClipSettings,
    "studies": StudySettings,
}


@cache
def load_preset_params(preset, recipe):
    text = merge_params(presets.list_params_files(preset, recipe), {})
    return YAML(typ="safe", pure=True).load(text)


@pytest.mark.parametrize("recipe", presets.RECIPE_NAMES)
@pytest.mark.parametrize("preset", PROJECTS)
def test_every_preset_and_recipe_is_valid(preset, recipe, tmp_path):
    merged, defaults = load_preset_params(preset, recipe), load_preset_params("lines", "cpu")
    assert merged.keys() == defaults.keys()
    for name in merged.keys() - {"name", "data"}:
        assert merged[name].keys() == defaults[name].keys()
    for name, settings in SECTIONS.items():
        settings.parse(merged[name], name)
    YAML().dump({"data": merged["data"]}, tmp_path / "params.yaml")
    source = preset if preset in ("lines", "wbcatt") else "table"
    assert read_data_settings(tmp_path / "params.yaml").source == source


def test_every_shipped_params_file_is_used():
    used = {file for preset in PROJECTS for file in presets.list_params_files(preset, "paper")}
    shipped = {
        file for file in presets.PRESETS_DIRECTORY.rglob("*.yaml") if file.name != "concepts.yaml"
    }
    assert used == shipped | {
        PACKAGE_DATA_DIRECTORY / path for path in (PARAMS_PATH, STUDY_PARAMS_PATH)
    }


@pytest.mark.parametrize("preset", PROJECTS)
def test_each_preset_pins_its_base_and_prefers_one_pass(preset):
    cpu = load_preset_params(preset, "cpu")
    assert len(cpu["vlm"]["revision"]) == 40
    assert cpu["sft"]["layout"] == "one-pass"
    assert cpu["describe"]["readouts"][:2] == ["one-pass-int8", "one-pass"]


@pytest.mark.parametrize("preset", PROJECTS)
def test_paper_recipe_overrides_each_preset(preset):
    paper = load_preset_params(preset, "paper")
    assert (paper["lora"]["rank"], paper["lora"]["alpha"]) == (128, 256)
    assert (paper["sft"]["layout"], paper["describe"]["readouts"]) == ("sentences", ["generate"])
    assert (paper["targets"]["max_images"], paper["classifier"]["fit_on"]) == (None, "predicted")
    assert paper["judge"]["model"] == "meta-llama/Llama-3.2-3B-Instruct"
    steps = presets.list_setup_commands(preset, "paper")
    if preset in ("isic", "derm7pt"):
        assert paper["vlm"]["revision"] is None
        assert "BiomedCLIP" in paper["clip"]["model"]
        assert steps[0].split()[-1] == paper["vlm"]["base"]
    else:
        assert (paper["vlm"]["base"], steps) == ("llava-hf/llava-1.5-7b-hf", [])


def test_paper_recipe_selects_the_papers_lines_generator():
    sizes = read_yaml(PACKAGE_DATA_DIRECTORY / "params.yaml")["data"]
    assert load_preset_params("lines", "paper")["data"] == sizes | {"recipe": "paper"}


def test_table_preset_has_no_crop_and_no_augmentation():
    table = load_preset_params(None, "cpu")
    assert table["image"]["crop"] is None
    assert table["augment"] == {"flip": False, "rotate": "none", "shift": 0}


def test_grpo_is_off_and_its_defaults_are_the_papers():
    params = PACKAGE_DATA_DIRECTORY / "params.yaml"
    assert TrainingSettings.from_params("training", params).mode == "sft"
    grpo = GrpoSettings.from_params("grpo", params)
    assert (grpo.generations, grpo.temperature, grpo.top_p, grpo.beta) == (4, 0.7, 0.85, 0.001)
    assert (grpo.learning_rate, grpo.weight_decay, grpo.epochs) == (1e-5, 0, 1)
    assert (grpo.reward, grpo.skip_ties) == ("judge", False)
