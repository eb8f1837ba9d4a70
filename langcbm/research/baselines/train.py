"""Trains the baselines on SFT's images, in SFT's order and with its augmentation.

Each head is fitted on frozen features, fine-tuned together with the vision encoder, and refitted
on the new features. A two-stage model then fits its label head.

The encoder is loaded, adapted, optimized and clipped by the same code as in SFT
(training/trainer.py). The loop is `fit_model`, not transformers' `Trainer`: it also runs the many
short head fits of a learning-rate search, steps one optimizer for the encoder and another for a
float32 head on the CPU, and standardizes validation features by training statistics.
"""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from tqdm import tqdm
from transformers import get_scheduler

from langcbm.concepts.schema import Schema
from langcbm.data.examples import Example, filter_by_split
from langcbm.data.targets import Target, split_targets
from langcbm.errors import LangCBMError, format_list
from langcbm.images.preprocessing import Pixels
from langcbm.research.baselines.baseline import BASELINE_FACTORIES, Baseline
from langcbm.research.baselines.encoders import (
    DiskFeatureCache,
    FeatureCache,
    build_image_loader,
    load_vision_encoder,
)
from langcbm.research.baselines.models.base import (
    BaselineModel,
    BaselineTask,
    FeatureBatch,
    LossFunction,
)
from langcbm.research.baselines.settings import (
    BASELINE_NAMES,
    BaselineName,
    BaselineSettings,
    group_by_shared_encoder,
)
from langcbm.training.descriptions import sample_stratified
from langcbm.training.sft.batches import TargetImageLoader, build_concept_label_tensor
from langcbm.training.sft.concept_loss import ConceptLoss
from langcbm.training.sft.config import SftRunConfig
from langcbm.training.trainer import MAX_GRADIENT_NORM

HEAD_LEARNING_RATES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 3e-1)
_HEAD_BATCH_SIZE = 64
_HEAD_EPOCHS = 12
_MIN_HEAD_STEPS = 160
_STATISTICS_IMAGE_COUNT = 200
_MIN_BATCH_SIZE = 4  # each batch is standardized by its mean and variance

_FeatureExtractor = Callable[[Sequence[Example]], Tensor]


@dataclass(frozen=True)
class TrainingSchedule:
    step_count: int
    scheduler_type: str = "linear"
    warmup_fraction: float = 0.05
    evaluation_count: int = 1


def train_baselines(
    names: Sequence[BaselineName],
    config: SftRunConfig,
    settings: BaselineSettings,
    schema: Schema,
    examples: Sequence[Example],
    targets: Sequence[Target],
    *,
    seed: int,
    cache: Path,
) -> dict[BaselineName, Baseline]:
    """Train each of `names`. No result depends on which other names are requested.

    Args:
        seed: Overrides `config.sft.seed`.
        cache: The directory in which frozen features are cached.

    Raises:
        LangCBMError: for an unknown name, no training or validation images, or diverged training.
    """
    if unknown := [name for name in names if name not in BASELINE_NAMES]:
        raise LangCBMError(
            f"There is no baseline {format_list(unknown)}. Names: {format_list(BASELINE_NAMES)}."
        )
    config = config.model_copy(update={"sft": config.sft.model_copy(update={"seed": seed})})
    data = _BaselineDataModule(config, schema, examples, targets)
    trainer = _BaselineTrainer(config, settings, schema, data, cache)
    trained: dict[BaselineName, Baseline] = {}
    for group in group_by_shared_encoder(names):
        model, extractor = trainer.train_first_stage(group[0])
        trained |= {name: trainer.train_second_stage(name, model, extractor) for name in group}
    return {name: trained[name] for name in names}


class _BaselineDataModule:
    """Builds the baselines' batches. Classes are indexed in sorted order.

    Attributes:
        target_examples: The training examples that have a target. No other image is trained on.
        validation_examples: The examples on which SFT's validation loss is also computed.
    """

    def __init__(
        self,
        config: SftRunConfig,
        schema: Schema,
        examples: Sequence[Example],
        targets: Sequence[Target],
    ) -> None:
        self._sft, self._schema = config.sft, schema
        self._by_id = by_id = {example.id: example for example in examples}
        self._targets, validation_targets = split_targets(by_id, targets, config.sft)
        self._load_images = TargetImageLoader(by_id, config.image, config.augment, config.sft.seed)
        self.train_examples = filter_by_split(examples, "train")
        self.classes = sorted({example.label for example in self.train_examples})
        self._class_indices = {label: index for index, label in enumerate(self.classes)}
        self.target_examples = [by_id[key] for key in dict.fromkeys(t.id for t in self._targets)]
        self.validation_examples = [
            by_id[t.id] for t in validation_targets if by_id[t.id].label in self._class_indices
        ]
        if not self.target_examples or not self.validation_examples:
            raise LangCBMError(
                "The baselines need annotated training images, "
                "and annotated validation images of the same classes."
            )

    def build_schedule(self) -> TrainingSchedule:
        """A single epoch cannot overfit, so it has no evaluations."""
        sft, epoch_count = self._sft, self._targets[-1].epoch + 1
        step_count = math.ceil(len(self._targets) / sft.batch_size)
        evaluation_count = min(sft.evaluations, epoch_count) if epoch_count > 1 else 0
        return TrainingSchedule(step_count, sft.schedule, sft.warmup, evaluation_count)

    def build_batch(self, examples: Sequence[Example], features: Tensor) -> FeatureBatch:
        labels = torch.tensor([self._class_indices[example.label] for example in examples])
        return FeatureBatch(features, build_concept_label_tensor(examples, self._schema), labels)

    def build_annotation_batch(self) -> FeatureBatch:
        """Return every annotated training example, with no features."""
        annotated = [example for example in self.train_examples if example.annotation]
        return self.build_batch(annotated, torch.empty(len(annotated), 0))

    def iter_batches(
        self, encode_images: Callable[[Pixels], Tensor], progress_label: str
    ) -> Iterator[FeatureBatch]:
        batch_size = self._sft.batch_size
        loader = build_image_loader(self._targets, batch_size, self._load_images)
        progress = tqdm(loader, progress_label, unit="step", mininterval=2, delay=2)
        for step, pixels in enumerate(progress):
            targets = self._targets[step * batch_size : (step + 1) * batch_size]
            yield self.build_batch([self._by_id[t.id] for t in targets], encode_images(pixels))


class _BaselineTrainer:
    def __init__(
        self,
        config: SftRunConfig,
        settings: BaselineSettings,
        schema: Schema,
        data: _BaselineDataModule,
        cache_directory: Path,
    ) -> None:
        self._config, self._data = config, data
        has_adapter = config.lora.vision != "none" or config.lora.connector
        is_trainable = has_adapter or settings.backbone == "resnet"
        self._tunes_encoder = is_trainable and not settings.frozen
        if self._tunes_encoder and config.sft.batch_size < _MIN_BATCH_SIZE:
            raise LangCBMError(
                f"The baselines need an sft.batch_size of {_MIN_BATCH_SIZE} or more, "
                f"not {config.sft.batch_size}."
            )
        encoder = load_vision_encoder(config, settings)
        self._frozen_features = DiskFeatureCache(encoder, config.image, cache_directory)
        limit = settings.sample_images if self._tunes_encoder else None
        self._head_examples = sample_stratified(data.target_examples, limit)
        stride = math.ceil(len(self._head_examples) / _STATISTICS_IMAGE_COUNT)
        self._statistics_examples = self._head_examples[::stride]
        feature_count = self._frozen_features(self._head_examples).shape[1]
        concept_labels = build_concept_label_tensor(data.train_examples, schema)
        concept_loss = ConceptLoss(schema, concept_labels, config.sft.balance)
        self._task = BaselineTask(schema, data.classes, feature_count, concept_loss, settings)

    def train_first_stage(self, name: BaselineName) -> tuple[BaselineModel, _FeatureExtractor]:
        """Fit the head before the encoder: a random head gives the encoder noisy gradients."""
        torch.manual_seed(self._config.sft.seed)
        model = BASELINE_FACTORIES[name](self._task)
        extractor = self._build_extractor(self._frozen_features)
        batches = self._build_head_batches(extractor)
        for stage in model.get_warmup_stages():
            fit_head(model, stage.module, stage.loss_function, *batches)
        head_learning_rate = fit_head(model, model, model.compute_loss, *batches)
        if self._tunes_encoder:
            extractor = self._fine_tune_encoder(name, model, head_learning_rate)
            # Standardizing each batch separately added noise to the head's thresholds, so refit it.
            fit_head(model, model, model.compute_loss, *self._build_head_batches(extractor))
        return model, extractor

    def train_second_stage(
        self, name: BaselineName, first_stage_model: BaselineModel, extractor: _FeatureExtractor
    ) -> Baseline:
        model, data = BASELINE_FACTORIES[name](self._task).eval(), self._data
        model.load_state_dict(first_stage_model.state_dict())
        torch.manual_seed(self._config.sft.seed)
        if stage := model.get_second_stage():
            train = (
                self._encode_batch(self._head_examples, extractor)
                if stage.uses_features
                else data.build_annotation_batch()
            )
            validation = self._encode_batch(data.validation_examples, extractor)
            fit_head(model, stage.module, stage.loss_function, train, validation)
        with torch.no_grad():
            model.fit_statistics(lambda: self._encode_batch(self._statistics_examples, extractor))
        return Baseline(name, model, extractor)

    def _fine_tune_encoder(
        self, name: BaselineName, model: BaselineModel, head_learning_rate: float
    ) -> _FeatureExtractor:
        config, data = self._config, self._data
        encoder = copy.deepcopy(self._frozen_features.vision_encoder)
        batch_size_factor = min(1, config.sft.batch_size / _HEAD_BATCH_SIZE) ** 0.5
        head_optimizer = _build_head_optimizer(model, head_learning_rate * batch_size_factor)

        def encode_images(pixels: Pixels) -> Tensor:
            # Use batch statistics: the features' mean and variance drift while the encoder trains.
            features = encoder(pixels)
            return _standardize(features, features)

        def build_current_extractor() -> _FeatureExtractor:
            return self._build_extractor(FeatureCache(encoder, config.image))

        fit_model(
            model,
            model.compute_loss,
            data.iter_batches(encode_images, name),
            lambda: self._encode_batch(data.validation_examples, build_current_extractor()),
            [encoder.unfreeze(), head_optimizer],
            data.build_schedule(),
        )
        if not all(w.isfinite().all() for w in (*encoder.parameters(), *model.parameters())):
            raise LangCBMError(
                f"Training {name} diverged. Lower `baselines.learning_rate`, "
                "or `baselines.resnet.learning_rate` for a ResNet."
            )
        return build_current_extractor()

    def _build_head_batches(
        self, extractor: _FeatureExtractor
    ) -> tuple[FeatureBatch, FeatureBatch]:
        """Return the batch that heads are fitted on, and the one that selects a learning rate."""
        train = self._encode_batch(self._head_examples, extractor)
        return train, self._encode_batch(self._data.validation_examples, extractor)

    def _encode_batch(
        self, examples: Sequence[Example], extractor: _FeatureExtractor
    ) -> FeatureBatch:
        return self._data.build_batch(examples, extractor(examples))

    def _build_extractor(self, cache: FeatureCache) -> _FeatureExtractor:
        return lambda examples: _standardize(cache(examples), cache(self._statistics_examples))


def _standardize(features: Tensor, reference: Tensor) -> Tensor:
    variance = reference.var(0, correction=0)
    # The added term avoids amplifying near-constant features, which a ResNet can have.
    return (features - reference.mean(0)) / (variance + 0.01 * variance.mean() + 1e-12).sqrt()


def fit_head(
    model: nn.Module,
    submodule: nn.Module,
    loss_function: LossFunction,
    train: FeatureBatch,
    validation: FeatureBatch,
) -> float:
    """Train `submodule` of `model` at the best learning rate on `validation`, and return that rate.

    The search hill-climbs from the middle of `HEAD_LEARNING_RATES`.
    """
    step_count = max(_MIN_HEAD_STEPS, _HEAD_EPOCHS * len(train) // _HEAD_BATCH_SIZE)
    schedule = TrainingSchedule(step_count, evaluation_count=4)
    initial_state = copy.deepcopy(submodule.state_dict())
    losses, states = {}, {}
    best_index = len(HEAD_LEARNING_RATES) // 2 - 1
    while untried := [
        index
        for index in (best_index, best_index - 1, best_index + 1)
        if index in range(len(HEAD_LEARNING_RATES)) and index not in losses
    ]:
        index = untried[0]
        submodule.load_state_dict(initial_state)
        optimizer = _build_head_optimizer(submodule, HEAD_LEARNING_RATES[index])
        batches = _sample_batches(train, step_count)
        losses[index] = fit_model(
            model, loss_function, batches, lambda: validation, [optimizer], schedule
        )
        states[index] = copy.deepcopy(submodule.state_dict())
        best_index = min(losses, key=losses.__getitem__)
    submodule.load_state_dict(states[best_index])
    return HEAD_LEARNING_RATES[best_index]


def fit_model(
    model: nn.Module,
    loss_function: LossFunction,
    batches: Iterable[FeatureBatch],
    load_validation: Callable[[], FeatureBatch],
    optimizers: Sequence[Optimizer],
    schedule: TrainingSchedule,
) -> float:
    """Train the optimizers' weights, restore those with the lowest validation loss, and return it.

    With no evaluations, the last weights are kept and the returned loss is infinite.
    """
    weights = [w for o in optimizers for group in o.param_groups for w in group["params"]]
    step_count = schedule.step_count
    warmup_step_count = math.ceil(schedule.warmup_fraction * step_count)
    schedulers = [
        get_scheduler(schedule.scheduler_type, optimizer, warmup_step_count, step_count)
        for optimizer in optimizers
    ]
    evaluation_steps = {
        math.ceil(step_count * (index + 1) / schedule.evaluation_count)
        for index in range(schedule.evaluation_count)
    }
    best_loss, best_weights = math.inf, weights
    model.train()
    for step, batch in enumerate(batches, 1):
        loss_function(batch).backward(inputs=weights)
        nn.utils.clip_grad_norm_(weights, MAX_GRADIENT_NORM)
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        if step in evaluation_steps:
            model.eval()
            if (loss := _compute_validation_loss(loss_function, load_validation)) < best_loss:
                best_loss, best_weights = loss, [weight.detach().clone() for weight in weights]
            model.train()
    model.eval()
    for weight, best_weight in zip(weights, best_weights, strict=True):
        weight.detach().copy_(best_weight)
    return best_loss


def _build_head_optimizer(head: nn.Module, learning_rate: float) -> Optimizer:
    return torch.optim.AdamW(head.parameters(), learning_rate, fused=True)


def _sample_batches(dataset: FeatureBatch, step_count: int) -> Iterator[FeatureBatch]:
    epoch_count = math.ceil(step_count * _HEAD_BATCH_SIZE / len(dataset))
    order = torch.cat([torch.randperm(len(dataset)) for _ in range(epoch_count)])
    return (dataset[indices] for indices in order.split(_HEAD_BATCH_SIZE)[:step_count])


@torch.no_grad()
def _compute_validation_loss(
    loss_function: LossFunction, load_validation: Callable[[], FeatureBatch]
) -> float:
    dataset = load_validation()
    batches = (dataset[indices] for indices in torch.arange(len(dataset)).split(_HEAD_BATCH_SIZE))
    return sum(loss_function(batch).item() * len(batch) for batch in batches) / len(dataset)
