"""The linear probe against which the vision encoder is pretrained, without the language model.

The language model accounts for most of a step's cost, and from a random initialization it takes
hundreds of steps before any image information reaches its output. So the vision encoder first
learns the concepts against an online ridge regression. That probe then initializes the `lora_A`
matrix of the connector's adapter, and the language model only has to learn to verbalize its
outputs. The result is an ordinary LoRA adapter.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from langcbm.training.sft.concept_loss import ConceptLoss
from langcbm.vlm.backbone import Backbone
from langcbm.vlm.hardware import create_autocast

_RIDGE_PENALTY = 1.0  # in units of each feature's variance between images
_TOKEN_WEIGHT = 0.3  # of the error of individual tokens, relative to that of their mean
_MIN_WINDOW_SIZE = 320  # images
_WINDOW_FRACTION = 0.05  # of all images so far, since the tokens drift slowly in a long run
_LOGIT_SCALE = 4  # the log odds that a probe output of 1 maps to
_RELATIVE_STEP_SIZE = 0.2  # an image token's movement per step along a probe row, over its norm
_UPDATE_RMS = 0.2  # of a weight update over the learning rate: AdamW's, which Muon is scaled to


class RidgeProbe(nn.Module):
    """An online ridge regression from image tokens to concepts, which tracks drifting tokens.

    It is solved from running moments, so it has no learning rate and no parameters. Like LoRA it
    has no bias: an additional output, regressed to 1 for every image, provides a constant feature.
    """

    seen: Tensor  # the number of images so far
    _priors: Tensor  # (values,)
    _between: Tensor  # (width, width): the second moment of each image's mean token
    _within: Tensor  # (width, width): the covariance of an image's tokens
    _cross: Tensor  # (width, values + 1): mean tokens times (labels - priors), and times 1

    def __init__(self, width: int, priors: Tensor) -> None:
        super().__init__()
        self.register_buffer("seen", torch.tensor(0))
        self.register_buffer("_priors", priors.double())
        self.register_buffer("_between", self._priors.new_zeros(width, width))
        self.register_buffer("_within", self._priors.new_zeros(width, width))
        self.register_buffer("_cross", self._priors.new_zeros(width, len(priors) + 1))

    def forward(self, tokens: Tensor) -> Tensor:
        """Map (images, tokens, width) to unclamped probability estimates (images, values)."""
        return (tokens.double().mean(1) @ self._solve_weights()[:, :-1] + self._priors).float()

    @torch.no_grad()
    def partial_fit(
        self, tokens: Tensor, concept_labels: Tensor, extra_window_size: int = 0
    ) -> None:
        """Update the moments. NaN in `concept_labels` is imputed with the probe's prediction.

        Older images decay exponentially, unless `extra_window_size` grows by each batch's size.
        """
        if concept_labels.isnan().any():
            imputed = self(tokens).clamp(0, 1)
            concept_labels = concept_labels.where(concept_labels.isfinite(), imputed)
        targets = nn.functional.pad(concept_labels - self._priors, (0, 1), value=1)
        means = tokens.double().mean(1)
        residuals = (tokens.float() - means[:, None].float()).flatten(0, 1)
        image_count = int(self.seen.add_(len(tokens)))
        base_window_size = max(_MIN_WINDOW_SIZE, _WINDOW_FRACTION * image_count, len(tokens))
        window_size = min(image_count, base_window_size + extra_window_size)
        for moment, batch_moment in (
            (self._between, means.T @ means / len(means)),
            (self._within, residuals.T @ residuals / len(residuals)),
            (self._cross, means.T @ targets / len(means)),
        ):
            moment.lerp_(batch_moment.double(), len(tokens) / window_size)

    def compute_low_rank_projection(self, rank: int) -> Tensor:
        """Return at most `rank` rows: the outputs' principal directions, then the constant."""
        weights = self._solve_weights().T
        # Standardize the outputs, so that rare values are represented among the directions.
        scaled = weights[:-1] / ((self._priors * (1 - self._priors)).sqrt() + 0.1)[:, None]
        directions, variances, _ = torch.linalg.svd(scaled @ self._between @ scaled.T)
        # Partial whitening: full whitening would amplify the noise of low-variance directions.
        scales = (variances * variances[0]) ** 0.25
        rows = directions.T @ scaled / scales.clamp(min=0.03 * scales[0] + 1e-6)[:, None]
        return torch.cat([rows[: rank - 1], weights[-1:]]).float()

    def _solve_weights(self) -> Tensor:
        variances = (self._between.diagonal() - self._cross[:, -1] ** 2).clamp(min=0)
        ridge = _RIDGE_PENALTY * (variances + 0.01 * variances.mean()) + 1e-6
        moments = self._between + _TOKEN_WEIGHT * self._within + ridge.diag()
        weights: Tensor = torch.linalg.solve(moments, self._cross)
        return weights


class ProbedVisionEncoder(nn.Module):
    """The LoRA weights that precede the connector's last layer, and a probe on that layer's input.

    The backbone is not a submodule, so a checkpoint holds none of its frozen weights.
    """

    def __init__(self, backbone: Backbone, concept_loss: ConceptLoss) -> None:
        super().__init__()
        self._backbone, self._concepts = backbone, concept_loss
        layer = self._get_last_connector_layer()
        downstream = {*layer.parameters(), *backbone.language_model.parameters()}
        self.weights = nn.ParameterList(
            w for w in backbone.model.parameters() if w.requires_grad and w not in downstream
        )
        # A token may concatenate several patches, as in SmolVLM. The probe reads their mean.
        self._patches_per_token = backbone.architecture.get_patches_per_token(backbone.model.config)
        self.probe = RidgeProbe(layer.in_features // self._patches_per_token, concept_loss.priors)

    def move_to_device(self, device: torch.device) -> None:
        """Also move the backbone, which a trainer does not see."""
        self._backbone.model.to(device)
        self.to(device)

    def forward(self, pixel_values: Tensor, concept_labels: Tensor) -> dict[str, Tensor]:
        """The probe predicts a batch before it is fitted on it, so the loss is out of sample."""
        _, probe_inputs = self._encode_images(pixel_values)
        logits = self._compute_logits(probe_inputs)
        if self.training:
            with torch.autocast(probe_inputs.device.type, enabled=False):
                self.probe.partial_fit(probe_inputs, concept_labels)
        return {"loss": self._concepts(logits, concept_labels).mean()}

    def encode_with_logits(self, pixel_values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the language model's image tokens, and the probe's logits for the same images."""
        image_tokens, probe_inputs = self._encode_images(pixel_values)
        return image_tokens, self._compute_logits(probe_inputs.detach())

    @torch.no_grad()
    def fit_probe(self, batches: Iterable[Mapping[str, Tensor]], *, use_decay: bool = True) -> None:
        """Fit the probe alone. Without `use_decay`, all of `batches` have equal weight."""
        device, image_count = self.probe.seen.device, 0
        for batch in batches:
            with create_autocast(device):
                _, probe_inputs = self._encode_images(batch["pixel_values"].to(device))
            image_count += len(probe_inputs)
            extra_window_size = 0 if use_decay else image_count
            self.probe.partial_fit(
                probe_inputs, batch["concept_labels"].to(device), extra_window_size
            )

    @torch.no_grad()
    def initialize_connector_from_probe(self, pixel_values: Tensor, learning_rate: float) -> None:
        """Freeze the encoder, and copy the probe into `lora_A`, scaled to suit `learning_rate`."""
        self.weights.requires_grad_(False)
        layer = self._get_last_connector_layer()
        lora_a, lora_b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
        with create_autocast(lora_b.device):
            image_tokens = self._backbone.encode_images(pixel_values.to(lora_b.device))
        token_norm = image_tokens.float().norm(dim=-1).mean()
        step_norm = _UPDATE_RMS * learning_rate * len(lora_b) ** 0.5 * layer.scaling["default"]
        projection = self.probe.compute_low_rank_projection(len(lora_a))
        rows = projection.repeat(1, self._patches_per_token) / self._patches_per_token
        lora_a[: len(rows)] = rows * _RELATIVE_STEP_SIZE * token_norm / step_norm

    def _get_last_connector_layer(self) -> Any:
        return [m for m in self._backbone.connector.modules() if isinstance(m, LoraLayer)][-1]

    def _encode_images(self, pixel_values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output of the connector's last layer, and its input averaged over patches."""
        inputs: list[Tensor] = []
        layer = self._get_last_connector_layer()
        with layer.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0])):
            image_tokens = self._backbone.encode_images(pixel_values)
        return image_tokens, inputs[0].unflatten(-1, (self._patches_per_token, -1)).float().mean(2)

    def _compute_logits(self, probe_inputs: Tensor) -> Tensor:
        with torch.autocast(probe_inputs.device.type, enabled=False):
            probabilities: Tensor = self.probe(probe_inputs)
        # An exclusive value gets the other half of its log odds from the competing value.
        return _LOGIT_SCALE * (probabilities - 0.5) * (2 - self._concepts.exclusive.float())
