"""One pass beside `generate` on CUB's 28 groups. It needs no adapter and no images.

python benchmarks/cub_speed.py             # the CPU preset's base model
python benchmarks/cub_speed.py TOKENIZER   # random weights in LLaVA 1.5 7B's shape, on a GPU

TOKENIZER is a directory with any tokenizer that has an `<image>` token. That run also times SFT.
"""

import random
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import transformers as tf
from PIL import Image
from safetensors.torch import save_file

from langcbm.concepts.schema import Schema
from langcbm.data.examples import Example, Split
from langcbm.data.targets import TargetSettings, verbalize_examples
from langcbm.deploy.benchmark_timing import SpeedComparison, measure_roofline, time_readout
from langcbm.images.preprocessing import Pixels
from langcbm.pipeline import presets
from langcbm.pipeline.params_file import merge_params
from langcbm.research.studies.cache import free_memory
from langcbm.serialization import read_yaml
from langcbm.training.sft.config import SftRunConfig
from langcbm.training.sft.train import train_sft
from langcbm.vlm.backends.local import TrainedVlm
from langcbm.vlm.generate import GenerateReadout
from langcbm.vlm.hardware import (
    get_device,
    get_dtype,
    get_peak_memory_bytes,
    has_int8,
    reset_peak_gpu_memory,
)
from langcbm.vlm.settings import ADAPTER_CONFIG_FILENAME, ADAPTER_WEIGHTS_FILENAME

SCHEMA = Schema.load(presets.get_preset_schema_path("cub"))
INFERENCE_COUNT, TRAIN_COUNT, VALIDATION_COUNT = 128, 240, 8
CHAT_TEMPLATE = "USER: <image>\n{{ messages[0].content[0].text }} ASSISTANT:"


def main(tokenizer: Path | None, work_directory: Path) -> None:
    if tokenizer:
        save_random_llava(tokenizer, base := work_directory / "base")
        config = build_sft_config(
            "paper", {"vlm": {"base": str(base)}, "sft": {"evaluations": 1}}, work_directory
        )
    else:
        config = build_sft_config("cpu", {}, work_directory)
    shape = (TRAIN_COUNT + VALIDATION_COUNT, config.image.size, config.image.size, 3)
    pixels = np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)
    examples = make_examples(pixels, work_directory)
    time_readouts(
        make_untrained_vlm(config, work_directory),
        examples[:INFERENCE_COUNT],
        pixels[:INFERENCE_COUNT],
    )
    if tokenizer:
        free_memory()
        time_training(config, examples, work_directory)


def save_random_llava(tokenizer_directory: Path, directory: Path) -> None:
    """The defaults of transformers' LlavaConfig are that model's sizes."""
    tokenizer: Any = tf.AutoTokenizer.from_pretrained(tokenizer_directory)
    config: Any = tf.LlavaConfig(
        text_config=tf.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=4096),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    size = config.vision_config.image_size
    tf.LlavaProcessor(
        tf.CLIPImageProcessorPil(size={"shortest_edge": size}, crop_size=size),
        tokenizer,
        patch_size=config.vision_config.patch_size,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=CHAT_TEMPLATE,
    ).save_pretrained(directory)
    with get_device():
        model = tf.AutoModelForImageTextToText.from_config(config, dtype=get_dtype())
    model.save_pretrained(directory)


def build_sft_config(name: str, changes: dict[str, Any], directory: Path) -> SftRunConfig:
    file = directory / "params.yaml"
    file.write_text(merge_params(presets.list_params_files("cub", name), changes))
    params = read_yaml(file)
    return SftRunConfig.parse({name: params[name] for name in SftRunConfig.model_fields}, file)


def make_examples(pixels: Pixels, directory: Path) -> list[Example]:
    """One value in each group, which makes the shortest kind of description."""
    choose, examples = random.Random(0).choice, []
    for row, image in enumerate(pixels):
        Image.fromarray(image).save(file := directory / f"{row}.png")
        annotation = {
            name: SCHEMA.parse_value(name, choose([*g.values])) for name, g in SCHEMA.groups.items()
        }
        split: Split = "train" if row < TRAIN_COUNT else "validation"
        examples.append(Example(file.name, str(file), None, "bird", split, annotation))
    return examples


def make_untrained_vlm(config: SftRunConfig, directory: Path) -> TrainedVlm:
    """Use an empty adapter: a merged adapter changes no tensor shape, so no timing."""
    (directory / ADAPTER_CONFIG_FILENAME).write_text("{}")
    save_file({}, directory / ADAPTER_WEIGHTS_FILENAME)
    ranges = directory / "ranges.safetensors"
    return TrainedVlm(
        config.vlm.resolve_directory(), directory, ranges, config.vlm.prompt, config.image, SCHEMA
    )


def time_readouts(vlm: TrainedVlm, examples: Sequence[Example], pixels: Pixels) -> None:
    if int8 := has_int8():
        vlm.save_activation_ranges(Path(example.image) for example in examples[:16])
    one_pass_timing = time_readout(vlm.load_one_pass_readout(int8=int8), pixels)
    free_memory()
    backbone = vlm.load_backbone()
    answers = backbone.encode_completions(
        [SCHEMA.format_description(example.annotation) for example in examples]
    )
    tokens = round(fmean(map(len, answers)))
    # An untrained model does not know when to end, so it is stopped at the mean length.
    endless = replace(backbone, eos_token_id=backbone.model.config.image_token_id)
    generate_timing = time_readout(GenerateReadout(endless, SCHEMA, tokens), pixels)
    roofline = measure_roofline(backbone, SCHEMA, pixels, int8=int8)
    print(f"{backbone.model.num_parameters():,} weights; `generate` writes {tokens} tokens")
    print(
        SpeedComparison(
            "one-pass-int8" if int8 else "one-pass", one_pass_timing, generate_timing, roofline
        )
    )


def time_training(config: SftRunConfig, examples: Sequence[Example], work_directory: Path) -> None:
    logged: dict[int, float] = {}

    def record_step_time(step: int, _: object) -> None:
        logged.setdefault(step, time.perf_counter())

    reset_peak_gpu_memory()
    train_sft(
        config,
        SCHEMA,
        examples,
        verbalize_examples(examples, SCHEMA, TargetSettings(epochs=1), config.sft),
        checkpoint_directory=work_directory / "checkpoints",
        output_directory=work_directory,
        log=record_step_time,
    )
    first, last = min(logged), max(logged)
    rate = (last - first) * config.sft.batch_size / (logged[last] - logged[first])
    peak = get_peak_memory_bytes() / 1e9
    print(f"SFT, steps {first} to {last}: {rate:.1f} images a second, in {peak:.1f} GB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]) if sys.argv[1:] else None, Path(scratch))
