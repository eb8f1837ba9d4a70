import gc
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForImageTextToText

import langcbm
from langcbm import LangCBMError
from langcbm.bottleneck.extractor import EXTRACTOR_CONFIG_FILENAME, FreeFormConfig
from langcbm.bottleneck.judge.settings import JudgeSettings
from langcbm.cli.project import pull
from langcbm.pipeline import paths
from langcbm.pipeline.tracking.registration import register_model
from langcbm.scoring.bundle import (
    BASE_MODEL_DIRECTORY_NAME,
    MANIFEST_FILENAME,
    Bundle,
    read_manifest,
)
from langcbm.scoring.gate import GateSettings
from langcbm.scoring.registry import download
from langcbm.scoring.registry.download import pull_model
from tests.bottleneck.judge.test_local import save_model
from tests.tiny import SCHEMA


def test_load_reports_cause_of_invalid_uri(register_version):
    register_version(0.9)
    for uri, message in {
        "models:/cell/1": "no model 'cell'. Models: cells, cells-adapter, cells-classifier",
        "models:/cells/7": "cells has no version 7. The newest is 1.",
        "models:/cells@champion": "no alias `champion`.*`langcbm promote cells 1`",
        "models:/cells": "must look like models:/NAME@champion",
        "models:/cells-adapter/1": "not a complete LangCBM model",
        "cells@champion": r"neither a model \w+ nor a URI",
    }.items():
        with pytest.raises(LangCBMError, match=message):
            langcbm.load(uri)


def test_pulled_directory_scores_without_registry_or_base_model(export, project, images):
    export(0.9)
    expected = langcbm.load(paths.MODEL).predict(images)
    manifest, base = (
        read_manifest(paths.MODEL),
        (paths.MODEL / BASE_MODEL_DIRECTORY_NAME).rename("elsewhere"),
    )
    files = {
        name: digest
        for name, digest in manifest.files.items()
        if not name.startswith(BASE_MODEL_DIRECTORY_NAME)
    }
    vlm = manifest.vlm.model_copy(update={"base": str(base)})
    manifest.model_copy(update={"files": files, "vlm": vlm}).write_json(
        paths.MODEL / MANIFEST_FILENAME
    )
    registered = register_model("cells", GateSettings())

    pulled = pull_model("models:/cells@candidate", Path("new/model"))
    for removed in ("mlflow", "outputs", base):
        shutil.rmtree(removed)

    model = langcbm.load("new/model")
    assert (pulled.version, model.version) == ("cells/1", "cells/1")
    assert pulled.content_hash == registered.content_hash
    assert "base/config.json" in pulled.files
    assert model.predict(images) == expected
    assert list(Path("new").iterdir()) == [Path("new/model")]


@pytest.fixture
def set_judge(tiny_bundle, tmp_path, monkeypatch):
    """Make every URI resolve to a model whose extractor uses the given judge."""
    monkeypatch.chdir(tmp_path)
    directory = shutil.copytree(tiny_bundle, tmp_path / "registered")
    monkeypatch.setattr(
        download, "open_model_uri", lambda _: Bundle(directory, read_manifest(directory), SCHEMA)
    )
    return lambda **judge: FreeFormConfig(placer=JudgeSettings(**judge)).write_json(
        directory / EXTRACTOR_CONFIG_FILENAME
    )


def test_pulled_directory_includes_judge(set_judge):
    set_judge(model=str(save_model("chat", Path("my judge"))))
    pulled = pull_model("models:/cells/1", Path("pulled"))
    shutil.rmtree("my judge")

    assert "judge/model.safetensors" in pulled.files
    assert langcbm.load("pulled").classify("A wide bar.")[0].unplaced == ("A wide bar.",)
    with pytest.raises(LangCBMError, match="my judge"):
        pull_model("models:/cells/1", Path("too late"))


def test_pull_prints_url_of_remote_judge(set_judge, capsys):
    set_judge(model="judge", url="http://127.0.0.1:8001")
    pull("models:/cells/1", Path("pulled"))
    output = capsys.readouterr().out
    assert "will be sent to http://127.0.0.1:8001" in output
    assert f"(content hash {read_manifest(Path('pulled')).content_hash[:12]})" in output


def test_copied_version_has_new_name_and_same_gate_result(client, register_version):
    register_version(0.5, threshold_failures=("Too low.",))
    register_version(0.9)
    client.copy_model_version("models:/cells/2", "live")
    client.copy_model_version("models:/cells/1", "live")

    assert langcbm.load("models:/live/1").version == "live/1"
    assert pull_model("models:/live/1", Path("good")).version == "live/1"
    assert pull_model("models:/live/2", Path("bad")).gate_failures == ("Too low.",)
    for source in ("models:/live/2", "bad"):
        with pytest.raises(LangCBMError, match="live/2 failed its quality gate"):
            langcbm.load(source)


def test_pull_overwrites_nothing_and_leaves_no_partial_directory(register_version, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    register_version(0.9)
    Path("empty").mkdir()
    assert pull_model("models:/cells/1", Path("empty")) == read_manifest(Path("empty"))
    for existing_path in ("empty", "params.yaml"):
        with pytest.raises(LangCBMError, match="not an empty directory"):
            pull_model("models:/cells/1", Path(existing_path))

    monkeypatch.setattr(download.Manifest, "write_json", raise_disk_full)
    with pytest.raises(LangCBMError, match="No space left"):
        pull_model("models:/cells/1", Path("new/model"))
    assert not any(Path("new").iterdir())


def test_download_is_deleted_when_model_is_collected(client, register_version):
    register_version(0.9)
    # MLflow fetches a `runs:` URI as it does the files on a server.
    run_id = client.get_model_version("cells", "1").run_id
    client.create_model_version("cells", f"runs:/{run_id}/model")

    model = langcbm.load("models:/cells/2")
    directory = model.bundle.directory
    gc.collect()
    assert (directory / MANIFEST_FILENAME).is_file()
    del model
    gc.collect()
    assert not directory.exists()


def test_load_needs_mlflow_only_for_uri_and_names_extra(tiny_bundle):
    script = (
        "import sys, langcbm; sys.modules['mlflow'] = None\n"
        "print(langcbm.load(sys.argv[1]).version)\n"
        "langcbm.load('models:/cells/1')"
    )
    process = subprocess.run(
        [sys.executable, "-c", script, tiny_bundle], capture_output=True, text=True
    )

    assert process.stdout.strip() == read_manifest(tiny_bundle).version
    assert process.stderr.endswith("Install LangCBM with its `registry` extra.\n")


def test_pull_writes_merged_server_weights(register_version):
    register_version(0.9)
    Path("used").mkdir()
    Path("used/notes.txt").touch()
    for weights, message in {
        "used": "not an empty directory",
        "new/vlm": "separate directories",
    }.items():
        with pytest.raises(LangCBMError, match=message):
            pull_model("models:/cells/1", Path("new"), Path(weights))
    assert not Path("new").exists()

    pull_model("models:/cells/1", Path("new"), Path("weights"))

    trained = langcbm.load("new").vlm.load_backbone().model.state_dict()
    served = AutoModelForImageTextToText.from_pretrained("weights").state_dict()
    assert all(served[name].equal(tensor.cpu()) for name, tensor in trained.items())
