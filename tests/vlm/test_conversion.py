import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

from langcbm.cli import app
from langcbm.errors import LangCBMError
from langcbm.training.descriptions import describe_examples
from langcbm.vlm import backbone as backbone_module
from langcbm.vlm.architectures import llava_conversion
from langcbm.vlm.backbone import Backbone
from langcbm.vlm.server_weights import write_server_weights
from tests import training_runs
from tests.tiny import IMAGE_SETTINGS, IMAGE_SIZE, PROMPT, SCHEMA
from tests.vlm.original_llava import CONFIG, VOCABULARY_SIZE, forward, write_checkpoint


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    directory = tmp_path_factory.mktemp("original")
    return directory, write_checkpoint(directory)


@pytest.fixture(scope="module")
def converted(original, tmp_path_factory):
    directory = tmp_path_factory.mktemp("converted")
    result = CliRunner().invoke(app, ["convert", str(original[0]), str(directory)])
    assert f"image.size to {IMAGE_SIZE}" in result.output
    return directory


def test_converted_model_matches_reference_implementation(original, converted, monkeypatch):
    monkeypatch.setattr(backbone_module, "get_dtype", lambda: torch.float32)
    backbone = Backbone.load(converted, PROMPT, IMAGE_SETTINGS)
    pixels = np.random.default_rng(0).integers(0, 256, (IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
    completion = SCHEMA.format_description({"colour": "light blue", "bar": "no"})
    ids = torch.tensor([backbone.prompt_ids + backbone.encode_completions([completion])[0]])
    with torch.no_grad():
        [logits] = backbone.model(ids, backbone.to_pixel_values(pixels[None])).logits
    expected = forward(*original, pixels, PROMPT, completion)
    torch.testing.assert_close(logits[:, :VOCABULARY_SIZE], expected, atol=1e-4, rtol=0)
    assert torch.equal(logits.argmax(1), expected.argmax(1))
    assert backbone.eos_token_id == CONFIG["eos_token_id"]


def test_converted_model_trains_and_gives_logits_for_every_group(
    converted, tiny_examples, tmp_path
):
    config = training_runs.make_sft_config(converted, validation_images=8)
    adapter = training_runs.train_tiny_adapter(config, tiny_examples, tmp_path, epochs=0.3)
    readout = training_runs.make_trained_vlm(converted, adapter).load_readout("one-pass")
    [output] = describe_examples(readout, tiny_examples[:1], config.image, "test").values()
    assert output.logits.keys() == SCHEMA.groups.keys()


def test_server_weights_keep_converted_prompt_ids(converted, tmp_path):
    backbone = Backbone.load(converted, PROMPT, IMAGE_SETTINGS)
    write_server_weights(backbone, IMAGE_SIZE, tmp_path)
    assert Backbone.load(tmp_path, PROMPT, IMAGE_SETTINGS).prompt_ids == backbone.prompt_ids


def test_load_of_unconverted_checkpoint_suggests_convert_command(original):
    with pytest.raises(LangCBMError, match="langcbm convert"):
        Backbone.load(original[0], PROMPT, IMAGE_SETTINGS)


def set_key(**keys):
    return lambda directory: (directory / "config.json").write_text(json.dumps({**CONFIG, **keys}))


def remove_files(pattern):
    return lambda directory: [file.unlink() for file in directory.glob(pattern)]


def truncate_shard(directory):
    shard = next(directory.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-9])


def add_tiling(directory):
    save_file({"model.image_newline": torch.zeros(32)}, directory / "more.safetensors")


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (set_key(model_type="llava"), "model_type.*llava_mistral"),
        (set_key(mm_projector_type="linear"), "mm_projector_type"),
        (set_key(mm_vision_tower="google/siglip"), "mm_vision_tower"),
        (set_key(intermediate_size=64), "do not fit.*mlp"),
        (remove_files("config.json"), "Cannot read"),
        (remove_files("tokenizer.model"), "lacks its tokenizer"),
        (remove_files("*.safetensors"), "Pickled weights are never read"),
        (remove_files("model-00002*"), "Is a shard missing"),
        (truncate_shard, "truncated"),
        (add_tiling, "do not fit.*image_newline"),
    ],
)
def test_convert_rejects_unsupported_or_incomplete_checkpoint(original, tmp_path, corrupt, message):
    source = shutil.copytree(original[0], tmp_path / "source")
    corrupt(source)
    with pytest.raises(LangCBMError, match=message):
        llava_conversion.convert_checkpoint(source, tmp_path / "new")
    assert list(tmp_path.iterdir()) == [source]


def test_convert_leaves_no_model_when_interrupted_and_never_overwrites(
    original, tmp_path, monkeypatch
):
    def raise_disk_full(*_):
        raise OSError

    with monkeypatch.context() as patch:
        patch.setattr(llava_conversion, "save_file", raise_disk_full)
        with pytest.raises(OSError):  # noqa: PT011
            llava_conversion.convert_checkpoint(original[0], tmp_path / "new")
    assert not (tmp_path / "new").exists()
    llava_conversion.convert_checkpoint(original[0], tmp_path / "new")
    assert list(tmp_path.iterdir()) == [tmp_path / "new"]
    with pytest.raises(LangCBMError, match="not empty"):
        llava_conversion.convert_checkpoint(original[0], tmp_path / "new")
