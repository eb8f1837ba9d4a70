"""Converts an original LLaVA checkpoint, as LLaVA-Med is published, to transformers' layout."""

import json
import math
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from pydantic import ConfigDict, Field
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from tqdm import tqdm

from langcbm.errors import LangCBMError, format_list
from langcbm.files import commit_path
from langcbm.serialization import StrictModel
from langcbm.vlm.architectures.llava import MODEL_CONFIG_FILENAME

_Shapes = Mapping[str, Sequence[int]]

_VISION_PREFIX, _PROJECTOR_PREFIX = (
    "model.vision_tower.vision_tower.vision_model.",
    "model.mm_projector.",
)
_NEW_PREFIXES = {
    _VISION_PREFIX: "vision_tower.vision_model.",
    f"{_PROJECTOR_PREFIX}0.": "multi_modal_projector.linear_1.",
    f"{_PROJECTOR_PREFIX}2.": "multi_modal_projector.linear_2.",
    "": "language_model.",
}
_VOCABULARY_WEIGHT_NAMES = ("model.embed_tokens.weight", "lm_head.weight")
_CLIP_HEAD_SIZE = 64

# Mistral's instruction format. The original tokenizes the text after the image apart, which
# gives it a leading space.
_CHAT_TEMPLATE = (
    "{% for message in messages %}{% if message.role == 'user' %}[INST] "
    "{% for part in message.content if part.type == 'image' %}{{ '<image> \\n' }}{% endfor %}"
    "{% endif %}{% for part in message.content if part.type == 'text' %}{{ part.text }}{% endfor %}"
    "{{ ' [/INST] ' if message.role == 'user' else '</s>' }}{% endfor %}"
)


class OriginalLlavaConfig(StrictModel):
    """The supported config.json: LLaVA 1.5 on Mistral. Extra keys configure Mistral."""

    model_config = ConfigDict(extra="allow")

    model_type: Literal["llava_mistral"]
    mm_vision_tower: str = Field(pattern="clip-vit")
    mm_projector_type: Literal["mlp2x_gelu"]
    mm_vision_select_layer: int
    mm_vision_select_feature: Literal["patch"] = "patch"
    mm_use_im_start_end: Literal[False] = False


def convert_checkpoint(source: Path, output_directory: Path) -> int:
    """Write `output_directory` one shard at a time, and return the model's image size.

    Raises:
        LangCBMError: before anything is written, if `source` is incomplete or unsupported.
    """
    if output_directory.exists() and any(output_directory.iterdir()):
        raise LangCBMError(f"{output_directory} is not empty. Name a new directory.")
    original_config = OriginalLlavaConfig.parse(
        _read_config(source), f"Cannot convert {source / MODEL_CONFIG_FILENAME}"
    )
    shards = sorted(source.glob("*.safetensors"))
    shapes = _read_shapes(shards, source)
    text_config = _build_text_config(original_config)
    vision_config = _infer_vision_config(shapes, source)
    _check_weights(shapes, _compute_expected_shapes(text_config, vision_config), source)
    processor = _build_processor(source, vision_config)
    # The original marks the image with a negative id. Here it needs a token and an embedding row.
    text_config.vocab_size = max(text_config.vocab_size, len(processor.tokenizer))
    config = transformers.LlavaConfig(
        architectures=["LlavaForConditionalGeneration"],
        dtype=text_config.dtype,
        text_config=text_config,
        vision_config=vision_config,
        image_token_index=processor.image_token_id,
        image_seq_length=(vision_config.image_size // vision_config.patch_size) ** 2,
        vision_feature_layer=original_config.mm_vision_select_layer,
    )

    # A fixed name, so that a rerun deletes the gigabytes that a killed run left.
    output_directory = output_directory.resolve()
    temporary_directory = output_directory.with_name(f".{output_directory.name}.unfinished")
    shutil.rmtree(temporary_directory, ignore_errors=True)
    config.save_pretrained(temporary_directory)
    processor.save_pretrained(temporary_directory)
    _write_weights(shards, text_config.vocab_size, temporary_directory)
    commit_path(temporary_directory, output_directory)
    return int(vision_config.image_size)


def _read_config(source: Path) -> object:
    try:
        return json.loads((source / MODEL_CONFIG_FILENAME).read_bytes())
    except (OSError, ValueError) as error:
        raise LangCBMError(f"Cannot read {source / MODEL_CONFIG_FILENAME}: {error}") from error


def _read_shapes(shards: Sequence[Path], source: Path) -> _Shapes:
    if not shards:
        raise LangCBMError(f"{source} has no .safetensors file. Pickled weights are never read.")
    shapes: dict[str, list[int]] = {}
    for shard in shards:
        try:
            with safe_open(shard, "pt") as file:
                shapes |= {name: file.get_slice(name).get_shape() for name in file.offset_keys()}
        except SafetensorError as error:
            raise LangCBMError(f"{shard} is truncated or corrupt: {error}") from error
    return shapes


def _build_text_config(original_config: OriginalLlavaConfig) -> Any:
    current_keys = {field.name for field in fields(transformers.MistralConfig)} - {"architectures"}
    legacy_keys = {"rope_theta", "rope_scaling", "torch_dtype"}
    return transformers.MistralConfig(
        **original_config.model_dump(include=current_keys | legacy_keys)
    )


def _infer_vision_config(shapes: _Shapes, source: Path) -> Any:
    """Infer CLIP's config from `shapes`: the checkpoint has its weights, but not its config."""
    try:
        hidden_size, _, patch_size, _ = shapes[f"{_VISION_PREFIX}embeddings.patch_embedding.weight"]
        position_count, _ = shapes[f"{_VISION_PREFIX}embeddings.position_embedding.weight"]
        intermediate_size, _ = shapes[f"{_VISION_PREFIX}encoder.layers.0.mlp.fc1.weight"]
    except KeyError as error:
        raise LangCBMError(
            f"{source} lacks the vision encoder's weight {error}. Is a shard missing?"
        ) from error
    return transformers.CLIPVisionConfig(
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        num_hidden_layers=sum(name.endswith("mlp.fc1.weight") for name in shapes),
        num_attention_heads=hidden_size // _CLIP_HEAD_SIZE,
        patch_size=patch_size,
        image_size=patch_size * math.isqrt(position_count - 1),
    )


def _compute_expected_shapes(text_config: Any, vision_config: Any) -> _Shapes:
    with torch.device("meta"):
        modules = {
            "": transformers.MistralForCausalLM(text_config),
            _VISION_PREFIX: transformers.CLIPVisionModel(vision_config),
            f"{_PROJECTOR_PREFIX}0.": torch.nn.Linear(
                vision_config.hidden_size, text_config.hidden_size
            ),
            f"{_PROJECTOR_PREFIX}2.": torch.nn.Linear(
                text_config.hidden_size, text_config.hidden_size
            ),
        }
    return {
        prefix + name: list(weight.shape)
        for prefix, module in modules.items()
        for name, weight in module.state_dict().items()
    }


def _check_weights(shapes: _Shapes, expected: _Shapes, source: Path) -> None:
    """transformers would initialize a missing weight randomly, and drop an unexpected one."""
    if missing := sorted(expected.keys() - shapes.keys()):
        raise LangCBMError(f"{source} lacks {format_list(missing, 3)}. Is a shard missing?")
    if unexpected := [name for name, shape in shapes.items() if shape != expected.get(name)]:
        raise LangCBMError(
            f"{source} has weights that do not fit LLaVA 1.5's design: "
            f"{format_list(unexpected, 3)}."
        )


def _build_processor(source: Path, vision_config: Any) -> Any:
    # Without a vocabulary file, transformers would build a tokenizer of three tokens.
    if not any(
        (source / name).is_file() for name in transformers.LlamaTokenizer.vocab_files_names.values()
    ):
        raise LangCBMError(f"{source} lacks its tokenizer, tokenizer.model.")
    tokenizer = transformers.LlamaTokenizer.from_pretrained(
        source, add_bos_token=True, extra_special_tokens={"image_token": "<image>"}
    )
    size = vision_config.image_size
    return transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size={"shortest_edge": size}, crop_size=size),
        tokenizer,
        patch_size=vision_config.patch_size,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=_CHAT_TEMPLATE,
    )


def _write_weights(shards: Sequence[Path], vocabulary_size: int, output_directory: Path) -> None:
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(tqdm(shards, "Converting", unit="shard", disable=None), 1):
        file = output_directory / f"model-{number:05}-of-{len(shards):05}.safetensors"
        weight_map |= dict.fromkeys(_write_shard(shard, vocabulary_size, file), file.name)
    size = sum(file.stat().st_size for file in output_directory.glob("*.safetensors"))
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    (output_directory / "model.safetensors.index.json").write_text(
        json.dumps(index, indent=2) + "\n"
    )


def _write_shard(shard: Path, vocabulary_size: int, file: Path) -> list[str]:
    weights = {
        _rename_weight(name): _extend_vocabulary(weight, vocabulary_size)
        if name in _VOCABULARY_WEIGHT_NAMES
        else weight
        for name, weight in load_file(shard).items()
    }
    save_file(weights, file, {"format": "pt"})
    return list(weights)


def _rename_weight(name: str) -> str:
    old_prefix = next(prefix for prefix in _NEW_PREFIXES if name.startswith(prefix))
    return _NEW_PREFIXES[old_prefix] + name.removeprefix(old_prefix)


def _extend_vocabulary(table: torch.Tensor, vocabulary_size: int) -> torch.Tensor:
    """A new token gets the mean row, so its logit is the mean too, and never the largest."""
    return torch.cat([table, table.mean(0).expand(vocabulary_size - len(table), -1)])
