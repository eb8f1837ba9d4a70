"""Supervised fine-tuning (SFT): trains a LoRA adapter with which the VLM describes concepts.

With `sft.tower_first` there are two stages. The vision stage pretrains the vision encoder against
a linear probe (probe.py). It reads no text, so runs that differ only in text can reuse it. The
language stage then trains the connector and the language model on a subset of the targets.
"""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from datasets import Dataset
from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import EarlyStoppingCallback, Trainer, TrainerState, set_seed
from trl import SFTConfig, SFTTrainer

from langcbm.concepts.schema import Schema
from langcbm.data.examples import Example, filter_by_split
from langcbm.data.targets import Target, split_targets
from langcbm.errors import LangCBMError
from langcbm.training.lora import add_adapter, save_adapter
from langcbm.training.sft.batches import SftCollator, build_concept_label_tensor
from langcbm.training.sft.concept_loss import ConceptLoss
from langcbm.training.sft.config import SftRunConfig, SftSettings
from langcbm.training.sft.one_pass_loss import OnePassLoss
from langcbm.training.sft.probe import ProbedVisionEncoder
from langcbm.training.trainer import (
    MetricLogger,
    build_adapter_optimizer,
    build_trainer_options,
    find_last_checkpoint,
    get_dataloader_options,
    load_training_backbone,
    run_trainer,
    write_history,
)
from langcbm.vlm.hardware import get_device

_VISION_METRIC_PREFIX = "tower_"
_VISION_WEIGHTS_FILENAME = "tower.safetensors"
_VISION_STATE_FILENAME = "trainer_state.json"
_PROBE_WARMUP_IMAGE_COUNT = 256
_MIN_TARGETS_PER_VALUE = 16


def train_sft(
    config: SftRunConfig,
    schema: Schema,
    examples: Sequence[Example],
    targets: Sequence[Target],
    *,
    checkpoint_directory: Path,
    output_directory: Path,
    log: MetricLogger,
    vision_encoder_directory: Path | None = None,
) -> None:
    """Write the adapter with the lowest validation loss, and the history, to `output_directory`.

    Args:
        targets: From `verbalize_examples` with `config.sft`. They are trained on unchanged.
        checkpoint_directory: Training resumes from its last checkpoint, if there is one.
        vision_encoder_directory: The output of `pretrain_vision_encoder`, to skip the vision stage.
    """
    model, setup, concept_loss = _initialize_run(config, schema, examples, targets)
    settings, backbone = config.sft, setup.collator.backbone
    states, teacher = {}, None
    if settings.tower_first:
        vision_stage = _VisionPretrainingStage(ProbedVisionEncoder(backbone, concept_loss), setup)
        states[_VISION_METRIC_PREFIX] = (
            vision_stage.load(vision_encoder_directory)
            if vision_encoder_directory
            else vision_stage.train(checkpoint_directory / "tower", log)
        )
        vision_stage.initialize_connector_from_probe()
        setup = setup.build_language_stage()
        teacher = vision_stage.vision_encoder if settings.uses_probe_distillation else None
    is_one_pass = settings.layout == "one-pass"
    trainer = _ConceptTrainer(
        OnePassLoss(backbone, schema, concept_loss, settings, teacher) if is_one_pass else None,
        processing_class=backbone.processor,
        **setup.build_arguments(model, checkpoint_directory),
    )
    states[""] = _train_to_best_checkpoint(trainer, log)
    if trainer.is_world_process_zero():
        save_adapter(model, config.vlm, output_directory / "adapter")
        write_history(states, output_directory)
        _write_validation_losses(trainer.state, output_directory)
    trainer.accelerator.wait_for_everyone()


def pretrain_vision_encoder(
    config: SftRunConfig,
    schema: Schema,
    examples: Sequence[Example],
    targets: Sequence[Target],
    *,
    checkpoint_directory: Path,
    output_directory: Path,
    log: MetricLogger,
) -> None:
    """Run only the vision stage, in a single process, and write it to `output_directory`."""
    _, setup, concept_loss = _initialize_run(config, schema, examples, targets)
    vision_encoder = ProbedVisionEncoder(setup.collator.backbone, concept_loss)
    stage = _VisionPretrainingStage(vision_encoder, setup)
    stage.save(stage.train(checkpoint_directory, log), output_directory)


@dataclass(frozen=True)
class _TrainerSetup:
    """The data, optimizer and schedule of one stage.

    The first `train_count` of `collator.targets` are trained on, and the rest are for validation.
    """

    collator: SftCollator
    settings: SftSettings
    train_count: int

    @cached_property
    def rare_value_indices(self) -> list[int]:
        """The first targets of each value that is rare among the first `language_images`."""
        collator = self.collator
        examples = [collator.examples[target.id] for target in collator.targets[: self.train_count]]
        is_present = build_concept_label_tensor(examples, collator.schema) == 1
        value_counts = is_present[: self.settings.language_images].sum(0)
        rare = is_present[:, value_counts < _MIN_TARGETS_PER_VALUE]
        is_selected = (rare & (rare.cumsum(0) <= _MIN_TARGETS_PER_VALUE)).any(1)
        return is_selected.nonzero().flatten().tolist()

    def build_language_stage(self) -> Self:
        """Select the first targets, since the vision encoder has overfitted the last ones."""
        targets, settings = self.collator.targets, self.settings
        selected = [*targets[: min(self.train_count, settings.language_images)]]
        rng = random.Random(settings.seed)
        for index in self.rare_value_indices:
            if index >= settings.language_images:
                selected.insert(rng.randrange(len(selected)), targets[index])
        overrides = {
            "evaluations": math.ceil(settings.evaluations * len(selected) / self.train_count),
            # A run this short is limited by its step count.
            "batch_size": math.ceil(settings.batch_size / 2),
        }
        collator = replace(self.collator, targets=[*selected, *targets[self.train_count :]])
        return type(self)(collator, settings.model_copy(update=overrides), len(selected))

    def iter_image_batches(self, indices: Sequence[int]) -> Iterator[dict[str, Tensor]]:
        batch_size = self.settings.batch_size
        for start in range(0, len(indices), batch_size):
            rows = [{"index": index} for index in indices[start : start + batch_size]]
            yield self.collator.collate_images(rows)

    def build_arguments(self, model: nn.Module, checkpoint_directory: Path) -> dict[str, Any]:
        """Return the keyword arguments of a `Trainer`."""
        validation_indices = range(self.train_count, len(self.collator.targets))
        return {
            "model": model,
            "args": self._build_trainer_config(checkpoint_directory),
            "data_collator": self.collator,
            "train_dataset": Dataset.from_dict({"index": range(self.train_count)}),
            "eval_dataset": Dataset.from_dict({"index": validation_indices}),
            "optimizers": (self._build_optimizer(model), None),
            "callbacks": [EarlyStoppingCallback(self.settings.patience)],
        }

    def build_vision_arguments(
        self, vision_encoder: nn.Module, checkpoint_directory: Path
    ) -> dict[str, Any]:
        """A vision encoder is small enough to train without activation checkpointing."""
        settings = self.settings.model_copy(update={"activation_checkpointing": False})
        setup = replace(self, settings=settings)
        arguments = setup.build_arguments(vision_encoder, checkpoint_directory)
        return arguments | {"data_collator": self.collator.collate_images}

    def _build_optimizer(self, model: nn.Module) -> Optimizer:
        settings = self.settings
        trainable = [weight for weight in model.parameters() if weight.requires_grad]
        language = set(self.collator.backbone.language_model.parameters())
        vision_weights = [weight for weight in trainable if weight not in language]
        language_weights = [weight for weight in trainable if weight in language]
        parameter_groups = [
            {"params": vision_weights, "lr": settings.learning_rate},
            {"params": language_weights, "lr": settings.language_learning_rate},
        ]
        return build_adapter_optimizer(parameter_groups, settings)

    def _build_trainer_config(self, checkpoint_directory: Path) -> SFTConfig:
        settings = self.settings
        interval = min(1 / settings.evaluations, 0.999)  # below 1, it is a fraction of all steps
        return SFTConfig(
            **build_trainer_options(settings, checkpoint_directory),
            **{f"dataloader_{name}": value for name, value in get_dataloader_options().items()},
            train_sampling_strategy="sequential",
            dataset_kwargs={"skip_prepare_dataset": True},
            remove_unused_columns=False,
            label_names=["concept_labels"],
            prediction_loss_only=True,
            max_length=None,
            per_device_train_batch_size=settings.batch_size,
            per_device_eval_batch_size=settings.batch_size,
            eval_strategy="steps",
            eval_steps=interval,
            save_steps=interval,
            load_best_model_at_end=True,
            metric_for_best_model="loss",
            restore_callback_states_from_checkpoint=True,
            logging_steps=10,
        )


@dataclass(frozen=True)
class _VisionPretrainingStage:
    vision_encoder: ProbedVisionEncoder
    setup: _TrainerSetup

    def train(self, checkpoint_directory: Path, log: MetricLogger) -> TrainerState:
        arguments = self.setup.build_vision_arguments(self.vision_encoder, checkpoint_directory)
        trainer = Trainer(**arguments)
        self.vision_encoder.move_to_device(trainer.args.device)
        if not find_last_checkpoint(checkpoint_directory):
            # Fit the probe first: an unfitted probe gives the encoder noisy gradients.
            self.vision_encoder.fit_probe(self._iter_warmup_batches())
        return _train_to_best_checkpoint(trainer, log, _VISION_METRIC_PREFIX)

    def save(self, state: TrainerState, directory: Path) -> None:
        save_file(self.vision_encoder.state_dict(), directory / _VISION_WEIGHTS_FILENAME)
        state.save_to_json(str(directory / _VISION_STATE_FILENAME))

    def load(self, directory: Path) -> TrainerState:
        """Restore what `save` wrote, instead of calling `train`. For a single process only."""
        self.vision_encoder.move_to_device(get_device())
        self.vision_encoder.load_state_dict(load_file(directory / _VISION_WEIGHTS_FILENAME))
        state: TrainerState = TrainerState.load_from_json(str(directory / _VISION_STATE_FILENAME))
        return state

    def initialize_connector_from_probe(self) -> None:
        setup = self.setup
        if setup.settings.uses_probe_distillation:
            # A teacher should be fitted on more than the few hundred images of its window.
            language_setup = setup.build_language_stage()
            batches = language_setup.iter_image_batches(range(language_setup.train_count))
            self.vision_encoder.fit_probe(batches, use_decay=False)
        else:
            # Rare values may have decayed out of the probe's window.
            self.vision_encoder.fit_probe(setup.iter_image_batches(setup.rare_value_indices))
        self.vision_encoder.initialize_connector_from_probe(
            next(self._iter_warmup_batches())["pixel_values"], setup.settings.learning_rate
        )

    def _iter_warmup_batches(self) -> Iterator[dict[str, Tensor]]:
        indices = range(self.setup.train_count)[-_PROBE_WARMUP_IMAGE_COUNT:]
        return self.setup.iter_image_batches(indices)


class _ConceptTrainer(SFTTrainer):
    """TRL's trainer. Without `one_pass_loss` it uses the paper's next-token loss on sentences."""

    def __init__(self, one_pass_loss: OnePassLoss | None, **trainer_arguments: Any) -> None:
        super().__init__(**trainer_arguments)
        self._one_pass_loss = one_pass_loss

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._one_pass_loss is None:
            del inputs["concept_labels"]
            return super().compute_loss(model, inputs, *args, **kwargs)
        with self.accelerator.autocast():
            return self._one_pass_loss(model, inputs)


def _initialize_run(
    config: SftRunConfig, schema: Schema, examples: Sequence[Example], targets: Sequence[Target]
) -> tuple[PeftModel, _TrainerSetup, ConceptLoss]:
    settings = config.sft
    set_seed(settings.seed)
    backbone = load_training_backbone(config.vlm, config.image)
    by_id = {example.id: example for example in examples}
    train, validation = split_targets(by_id, targets, settings)
    collator = SftCollator(
        backbone, schema, by_id, train + validation, config.image, config.augment, settings.seed
    )
    concept_labels = build_concept_label_tensor(filter_by_split(examples, "train"), schema)
    concept_loss = ConceptLoss(schema, concept_labels, settings.balance)
    model = add_adapter(backbone, config.lora)
    return model, _TrainerSetup(collator, settings, len(train)), concept_loss


def _train_to_best_checkpoint(
    trainer: Trainer, log: MetricLogger, metric_prefix: str = ""
) -> TrainerState:
    run_trainer(trainer, log, metric_prefix)
    if trainer.state.best_model_checkpoint is None:
        raise LangCBMError("Validation loss was never finite. Lower the learning rates in `sft`.")
    return trainer.state


def _write_validation_losses(state: TrainerState, directory: Path) -> None:
    """Write the table that `dvc plots` reads."""
    rows = [f"{e['step']},{e['eval_loss']}\n" for e in state.log_history if "eval_loss" in e]
    (directory / "validation_loss.csv").write_text("step,loss\n" + "".join(rows))
