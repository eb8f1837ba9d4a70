"""Each preset, from its download to scored images. The stages run in this process."""

import runpy
from pathlib import Path

import pytest
from ruamel.yaml import YAML

import langcbm
from langcbm.concepts.schema import Schema
from langcbm.data.examples import SPLITS, filter_by_split, read_examples
from langcbm.pipeline import init, paths, presets
from langcbm.serialization import read_yaml
from langcbm.tables.sheet import read_sheet
from tests import downloads
from tests.tiny import IMAGE_SIZE
from tests.tiny_encoder import make_encoder


def make_project(preset, recipe, directory):
    data = (
        None if preset == "lines" else getattr(downloads, f"write_{preset}")(directory / "download")
    )
    concepts = data / "concepts.csv" if preset == "isic" else None
    init.init_project(
        directory / "project", preset=preset, data=data, concepts=concepts, recipe=recipe
    )
    return directory / "project"


def write_tiny_params(preset, base):
    yaml = YAML()
    params = yaml.load(paths.PARAMS)
    params["vlm"]["base"] = str(base)
    params["image"]["size"] = IMAGE_SIZE
    params["targets"]["max_images"] = 4
    params["sft"].update(batch_size=2, evaluations=1)
    if preset in ("awa2", "derm7pt"):  # no other test distils from their schemas
        make_encoder(Path("encoder"))
        params["extractor"].update(encoder="encoder", layers=1, steps=2)
    else:
        params["extractor"]["kind"] = "matching"
    params["describe"]["readouts"] = params["describe"]["readouts"][1:2] or ["generate"]
    # Two steps learn nothing, and a model that fails the gate would not load.
    params["gate"].update(min_concept_macro_f1=0, min_balanced_accuracy=0, min_class_sensitivity=0)
    if preset == "lines":
        params["data"].update(train=8, validation=4, test=4)
    yaml.dump(params, paths.PARAMS)


@pytest.mark.parametrize(
    ("preset", "recipe"), [*((name, "cpu") for name in presets.PRESET_NAMES), ("isic", "paper")]
)
def test_preset_runs_through_every_stage(preset, recipe, tiny_bases, tmp_path, monkeypatch):
    # Starting git and DVC takes longer than all the stages, and test_init.py covers it.
    monkeypatch.setattr(init, "init_repository", lambda *_, **__: None)
    monkeypatch.chdir(make_project(preset, recipe, tmp_path))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path.parent}/presets.db")
    write_tiny_params(preset, tiny_bases["llava" if recipe == "paper" else "smolvlm"])
    for stage in read_yaml(Path("dvc.yaml"))["stages"].values():
        runpy.run_path(f"pipelines/{stage['cmd'].split()[2]}.py", run_name="__main__")

    examples, schema = read_examples(paths.EXAMPLES), Schema.load(paths.SCHEMA)
    assert {example.split for example in examples} == set(SPLITS)
    assert all(example.annotation.keys() == schema.groups.keys() for example in examples)
    results = read_sheet(paths.SCORES / "results.csv").columns
    assert len(results["path"]) == len(filter_by_split(examples, "test"))
    assert "failed" not in results["status"]
    assert {f"concept.{group}" for group in schema.groups} <= results.keys()
    model = langcbm.load(paths.MODEL)
    (prediction,) = model.classify([schema.format_description(examples[0].annotation)])
    assert prediction.concepts == examples[0].annotation
