from dataclasses import replace

import pytest
import torch

from langcbm.data.targets import Target
from langcbm.images.preprocessing import ImageSettings
from langcbm.training.augmentation import Augmentation
from langcbm.training.lora import add_adapter
from langcbm.training.sft.batches import (
    IGNORE_INDEX,
    SftCollator,
    build_concept_label_tensor,
)
from langcbm.training.sft.concept_loss import ConceptLoss
from langcbm.training.sft.one_pass_loss import OnePassLoss
from langcbm.training.sft.probe import ProbedVisionEncoder
from langcbm.vlm.backbone import Backbone
from tests.tiny import IMAGE_SETTINGS, IMAGE_SIZE, PROMPT, SCHEMA
from tests.training_runs import make_sft_config


@pytest.fixture
def backbone(tiny_base):
    return Backbone.load(tiny_base, PROMPT, IMAGE_SETTINGS)


def collate(backbone, examples, targets, **augment):
    by_id, image = {example.id: example for example in examples}, ImageSettings(size=IMAGE_SIZE)
    collator = SftCollator(backbone, SCHEMA, by_id, targets, image, Augmentation(**augment), seed=0)
    return collator([{"index": index} for index in range(len(targets))])


def test_collator_labels_only_completion_and_eos_without_truncation(backbone, tiny_examples):
    texts = ["It has a bar.", " ".join(["It has no spot."] * 300)]
    batch = collate(backbone, tiny_examples, [Target("row 0", 0, text) for text in texts])
    assert batch["input_ids"].shape[1] > 1024
    for ids, labels, text in zip(batch["input_ids"], batch["labels"], texts, strict=True):
        assert ids[: len(backbone.prompt_ids)].tolist() == backbone.prompt_ids
        assert backbone.processor.decode(labels[labels != IGNORE_INDEX]).lstrip() == f"{text}</s>"


def test_collator_omits_eos_for_partially_confirmed_example(backbone, tiny_examples):
    complete = replace(tiny_examples[0], confirmed=True)
    partial = replace(tiny_examples[1], confirmed=True, annotation={"bar": "yes"})
    targets = [Target(example.id, 0, "It has a bar.") for example in (complete, partial)]
    labels = collate(backbone, [complete, partial], targets)["labels"]
    assert [backbone.eos_token_id in row for row in labels] == [True, False]


def test_collator_augments_only_training_images(backbone, tiny_examples):
    for example, is_augmented in ((tiny_examples[0], True), (tiny_examples[100], False)):
        targets = [Target(example.id, epoch, "") for epoch in (0, 1)]
        first, second = collate(backbone, tiny_examples, targets, rotate="any")["pixel_values"]
        assert torch.equal(first, second) != is_augmented


def test_one_pass_loss_ignores_unannotated_example(backbone, tiny_examples):
    partial = replace(tiny_examples[0], annotation={"bar": "no"})
    blank = replace(tiny_examples[1], annotation={})
    concept_loss = ConceptLoss(SCHEMA, build_concept_label_tensor([partial], SCHEMA), balance=0.3)
    loss = OnePassLoss(
        backbone, SCHEMA, concept_loss, make_sft_config("unused", description_share=0).sft, None
    )
    model = add_adapter(backbone, make_sft_config("unused").lora).float()

    def compute_loss(*examples):
        batch = collate(backbone, examples, [Target(e.id, 0, "") for e in examples])
        return loss(model, batch)

    assert compute_loss(partial, blank).item() == pytest.approx(
        compute_loss(partial).item(), abs=1e-4
    )
    compute_loss(partial, blank).backward()
    gradients = {name: w.grad for name, w in model.named_parameters() if w.grad is not None}
    assert gradients
    assert all("lora_" in name and grad.isfinite().all() for name, grad in gradients.items())


def test_one_pass_loss_interpolates_label_and_distillation_losses(backbone, tiny_examples):
    examples = tiny_examples[:8]
    batch = collate(backbone, examples, [Target(e.id, 0, "") for e in examples])
    concept_loss = ConceptLoss(SCHEMA, batch["concept_labels"], balance=0.3)
    model = add_adapter(backbone, make_sft_config("unused").lora).float()
    teacher = ProbedVisionEncoder(backbone, concept_loss)

    def compute_loss(probe_share, teacher=teacher, **overrides):
        settings = make_sft_config("unused", description_share=0, probe_share=probe_share).sft
        loss = OnePassLoss(backbone, SCHEMA, concept_loss, settings, teacher)
        return loss(model, batch | overrides).item()

    unfitted_loss, other_labels = compute_loss(1), batch["concept_labels"].roll(1, 0)
    teacher.fit_probe([batch])
    assert compute_loss(1, concept_labels=other_labels) == compute_loss(1) != unfitted_loss
    assert (
        compute_loss(0, concept_labels=other_labels)
        != compute_loss(0)
        == compute_loss(1, teacher=None)
    )
    assert compute_loss(0.25) == pytest.approx(0.75 * compute_loss(0) + 0.25 * compute_loss(1))
