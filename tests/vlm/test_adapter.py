import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from langcbm import LangCBMError
from langcbm.training.lora import LoraSettings, add_adapter, save_adapter
from langcbm.vlm.backbone import Backbone
from langcbm.vlm.backends.local import (
    ADAPTER_CONFIG_FILENAME,
    ADAPTER_WEIGHTS_FILENAME,
    merge_adapter,
)
from langcbm.vlm.settings import VlmSettings
from tests.tiny import IMAGE_SETTINGS, PROMPT

ALL_TARGETS = LoraSettings(rank=4, alpha=12, vision="all", language="all", connector=True)
HUB_SETTINGS = VlmSettings(base="maker/model", revision="a" * 40, prompt=PROMPT)


@pytest.fixture
def peft_model(backbone, tmp_path):
    model = add_adapter(backbone, ALL_TARGETS)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.1)
    save_adapter(model, HUB_SETTINGS, tmp_path)
    return model


def test_merge_adapter_matches_peft(peft_model, tiny_base, tmp_path):
    merged = Backbone.load(tiny_base, PROMPT, IMAGE_SETTINGS).model
    merge_adapter(merged, tmp_path)
    torch.testing.assert_close(merged.state_dict(), peft_model.merge_and_unload().state_dict())


def test_merge_adapter_rejects_keys_that_match_no_layer(peft_model, tiny_base, tmp_path):
    tensors = load_file(tmp_path / ADAPTER_WEIGHTS_FILENAME)
    save_file(
        {k.replace("layers.1.", "layers.9."): v for k, v in tensors.items()},
        tmp_path / ADAPTER_WEIGHTS_FILENAME,
    )
    with pytest.raises(LangCBMError, match=r"does not fit the base model: .*layers\.9"):
        merge_adapter(Backbone.load(tiny_base, PROMPT, IMAGE_SETTINGS).model, tmp_path)


def test_save_adapter_pins_base_revision_and_writes_no_pickle(peft_model, tmp_path):
    config = json.loads((tmp_path / ADAPTER_CONFIG_FILENAME).read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("maker/model", "a" * 40)
    assert {file.name for file in tmp_path.iterdir()} == {
        ADAPTER_CONFIG_FILENAME,
        ADAPTER_WEIGHTS_FILENAME,
    }


@pytest.mark.parametrize(
    ("vision", "layers"),
    [
        ("none", set()),
        ("paper", {"q_proj", "k_proj", "v_proj"}),
        ("attention", {"q_proj", "k_proj", "v_proj", "out_proj"}),
        ("all", {"q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2"}),
    ],
)
def test_add_adapter_selects_vision_and_language_targets_independently(backbone, vision, layers):
    settings = LoraSettings(rank=2, alpha=2, vision=vision, language="paper", connector=False)
    names = add_adapter(backbone, settings).targeted_module_names
    vision_names = {name for name in names if backbone.architecture.submodule_names.vision in name}
    assert {name.rpartition(".")[2] for name in vision_names} == layers
    other_layers = {name.rpartition(".")[2] for name in set(names) - vision_names}
    assert other_layers == {"q_proj", "k_proj", "v_proj", "o_proj"}
