"""GRPO: trains a LoRA adapter by rewarding each concept that a sampled description gets right.

TRL's trainer computes the advantages, the loss and the reference policy, and writes checkpoints.
Sampling and token log probabilities come from rollout.py, because TRL would preprocess images
differently from scoring, and would run each image and prompt once for every sample.
"""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from accelerate.utils import gather_object
from datasets import Dataset
from peft import PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load_file
from torch import Tensor
from transformers import TrainerCallback, TrainerState, set_seed
from trl import GRPOConfig, GRPOTrainer

from langcbm.bottleneck.extractor import Extractor
from langcbm.bottleneck.extractor_graph import export_extractor
from langcbm.bottleneck.judge.judge import Judge, open_judge, read_judgments, write_judgments
from langcbm.bottleneck.judge.settings import JudgeSettings
from langcbm.concepts.claims import Claims
from langcbm.concepts.schema import Schema
from langcbm.data.examples import Example, filter_by_split
from langcbm.data.targets import TargetSettings, verbalize_examples
from langcbm.errors import LangCBMError
from langcbm.images.preprocessing import ImageSettings
from langcbm.serialization import StrictModel
from langcbm.training.augmentation import Augmentation
from langcbm.training.grpo.rollout import Rollout, RolloutSample, compute_completion_log_probs
from langcbm.training.lora import LoraSettings, add_adapter, save_adapter
from langcbm.training.settings import GrpoSettings
from langcbm.training.sft.batches import SftCollator
from langcbm.training.trainer import (
    MetricLogger,
    build_trainer_options,
    load_training_backbone,
    run_trainer,
    write_history,
)
from langcbm.vlm.backbone import compute_token_limit
from langcbm.vlm.settings import ADAPTER_WEIGHTS_FILENAME, VlmSettings

_SAMPLE_LOG_INTERVAL_STEPS = 10


class GrpoRunConfig(StrictModel):
    """Every section of params.yaml that affects the GRPO adapter."""

    vlm: VlmSettings
    image: ImageSettings
    augment: Augmentation
    lora: LoraSettings
    grpo: GrpoSettings
    judge: JudgeSettings


def train_grpo(
    config: GrpoRunConfig,
    schema: Schema,
    examples: Sequence[Example],
    *,
    initial_adapter: Path | None,
    checkpoint_directory: Path,
    output_directory: Path,
    log: MetricLogger,
) -> Claims:
    """Write `adapter/` and the history to `output_directory`, and return the judge's judgments.

    Args:
        initial_adapter: The initial policy and the KL penalty's reference; None for the base model.
        checkpoint_directory: Training resumes from its last checkpoint, if there is one.
    """
    settings = config.grpo
    trainer_config = _build_trainer_config(settings, checkpoint_directory)
    target_settings = TargetSettings(
        epochs=settings.epochs, max_images=settings.max_images, seed=settings.seed
    )
    targets = verbalize_examples(filter_by_split(examples, "train"), schema, target_settings)
    if len(targets) < (images_per_step := settings.batch_size * trainer_config.world_size):
        raise LangCBMError(
            f"GRPO has {len(targets)} images, and a step takes {images_per_step}. "
            "Lower `grpo.batch_size`, or raise `grpo.epochs` or `grpo.max_images`."
        )
    set_seed(settings.seed)
    backbone = load_training_backbone(config.vlm, config.image)
    model = add_adapter(backbone, config.lora)
    if initial_adapter:
        _load_adapter_weights(model, initial_adapter)

    judgments_path = checkpoint_directory / "verdicts.json"
    saved_judgments = read_judgments(judgments_path, schema) if judgments_path.exists() else None
    judge = open_judge(config.judge, schema, saved_judgments)
    by_id = {example.id: example for example in examples}
    rollout = Rollout(
        SftCollator(backbone, schema, by_id, targets, config.image, config.augment, settings.seed),
        Extractor(export_extractor(schema), schema, judge if settings.reward == "judge" else None),
        settings,
        compute_token_limit(backbone, schema),
    )
    trainer = _DescriptionTrainer(
        rollout,
        model=model,
        args=trainer_config,
        train_dataset=Dataset.from_dict({"prompt": range(len(targets))}),
        processing_class=backbone.processor,
        callbacks=[_SaveJudgmentsCallback(judge, judgments_path)],
    )
    run_trainer(trainer, log)
    if trainer.is_world_process_zero():
        save_adapter(model, config.vlm, output_directory / "adapter")
        write_history({"": trainer.state}, output_directory)
    return _gather_judgments(judge)


def _build_trainer_config(settings: GrpoSettings, checkpoint_directory: Path) -> GRPOConfig:
    return GRPOConfig(
        **build_trainer_options(settings, checkpoint_directory),
        shuffle_dataset=False,
        per_device_train_batch_size=settings.batch_size * settings.generations,
        num_generations=settings.generations,
        temperature=settings.temperature,
        top_p=settings.top_p,
        # The original GRPO objective, which is no longer TRL's default.
        loss_type="grpo",
        use_bias_correction_kl=False,
        beta=settings.beta,
        pad_to_multiple_of=None,
        save_steps=settings.checkpoint_steps,
        logging_steps=1,
        log_multimodal=False,
    )


def _load_adapter_weights(model: PeftModel, directory: Path) -> None:
    """Check shapes first: PEFT ignores weights that match no layer, leaving the base model."""
    weights = load_file(directory / ADAPTER_WEIGHTS_FILENAME)
    expected = get_peft_model_state_dict(model, save_embedding_layers=False)
    if {k: w.shape for k, w in weights.items()} != {k: w.shape for k, w in expected.items()}:
        raise LangCBMError(
            f"The adapter in {directory} does not fit the settings `vlm` and `lora`."
        )
    set_peft_model_state_dict(model, weights)


class _DescriptionTrainer(GRPOTrainer):
    """Each `prompt` of its dataset is the index of a target."""

    def __init__(self, rollout: Rollout, **trainer_arguments: Any) -> None:
        super().__init__(reward_funcs=_get_rollout_rewards, **trainer_arguments)
        self._rollout = rollout
        self._backbone = rollout.collator.backbone
        self._samples: list[RolloutSample] = []

    def _generate(self, prompts: list[int]) -> tuple[Any, ...]:
        self._backbone.model.eval()  # activation checkpointing would disable the KV cache
        with self.accelerator.autocast():
            self._samples = samples = self._rollout(prompts[:: self.num_generations])
        self._backbone.model.train()
        self._log_metric("tokens", fmean(len(sample.completion_ids) for sample in samples))
        self._log_metric("cut_off", fmean(not sample.vlm_output.finished for sample in samples))
        skip_ties = self._rollout.settings.skip_ties
        active_targets = _find_untied_targets(samples) if skip_ties else set(prompts)
        loss_mask = [
            [int(sample.target_index in active_targets)] * len(sample.completion_ids)
            for sample in samples
        ]
        return (
            [self._backbone.prompt_ids] * len(samples),
            [list(sample.completion_ids) for sample in samples],
            loss_mask,
            [sample.vlm_output.description for sample in samples],
            None,
            None,
            {"rollout_rewards": [sample.reward for sample in samples]},
            # TRL treats these as images, and passes each to the method below with its row.
            [sample if sample.target_index in active_targets else None for sample in samples],
        )

    def _get_per_token_logps_and_entropies(
        self,
        model: torch.nn.Module,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        *,
        images: Sequence[RolloutSample | None],
        **_: Any,
    ) -> tuple[Tensor, Tensor, None]:
        samples = {row: sample for row, sample in enumerate(images) if sample}
        pixel_values = {sample.target_index: sample.pixel_values for sample in samples.values()}
        # TRL shuffles rows. Sort, so that the reference and the policy have the same rounding.
        target_indices = sorted(pixel_values)
        completions = [
            (target_indices.index(sample.target_index), sample.completion_ids)
            for sample in samples.values()
        ]
        with self.accelerator.autocast():
            active_log_probs = compute_completion_log_probs(
                model,
                self._backbone,
                torch.stack([pixel_values[index] for index in target_indices]),
                completions,
                self.temperature,
            )
        log_probs = active_log_probs.new_zeros(len(images), logits_to_keep)
        log_probs[list(samples), : active_log_probs.shape[1]] = active_log_probs
        log_probs = log_probs.where(attention_mask[:, -logits_to_keep:].bool(), 0)
        unused_entropies = torch.full_like(log_probs, torch.nan)
        return log_probs, unused_entropies, None

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        """Add the samples to the trainer's history, so that checkpoints contain them."""
        if "loss" in logs and self.state.global_step % _SAMPLE_LOG_INTERVAL_STEPS == 1:
            logs["samples"] = _format_samples(self._samples)
        super().log(logs, start_time)


def _get_rollout_rewards(rollout_rewards: list[float | None], **_: Any) -> list[float | None]:
    return rollout_rewards


def _find_untied_targets(samples: Sequence[RolloutSample]) -> set[int]:
    """Return the indices of the targets whose samples differ in reward.

    If there are none, return one anyway: every process must run a backward pass in each step.
    """
    last_rewards = {sample.target_index: sample.reward for sample in samples}
    untied = {s.target_index for s in samples if s.reward != last_rewards[s.target_index]}
    return untied or {samples[0].target_index}


def _format_samples(samples: Sequence[RolloutSample]) -> str:
    lines_by_target: dict[int, list[str]] = {}
    for sample in samples:
        text = " ".join(sample.vlm_output.description.split())
        suffix = "" if sample.vlm_output.finished else " [cut off]"
        lines = lines_by_target.setdefault(sample.target_index, [f"truth  {sample.target_text}"])
        lines.append(f"{sample.reward:+5}  {text}{suffix}")
    return "\n\n".join(map("\n".join, lines_by_target.values())) + "\n"


class _SaveJudgmentsCallback(TrainerCallback):
    """Saves the judgments just before each checkpoint, so that no checkpoint is newer than them."""

    def __init__(self, judge: Judge, path: Path) -> None:
        self._judge = judge
        self._path = path

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        if control.should_save:
            judgments = _gather_judgments(self._judge)
            if state.is_world_process_zero:
                write_judgments(judgments, self._path)


def _gather_judgments(judge: Judge) -> Claims:
    """Merge the judgments of all processes."""
    return dict(gather_object(list(judge.judgments.items())))
