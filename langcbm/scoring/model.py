"""The Python API: `predict`, `classify`, `intervene` and `reread`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, cast

from PIL import Image

from langcbm.concepts.schema import Annotation
from langcbm.errors import LangCBMError, require_extra
from langcbm.images.decode import load_pixels
from langcbm.images.memory import open_source
from langcbm.images.preprocessing import create_thumbnail
from langcbm.images.source import ImageSource, hash_source
from langcbm.prediction import Prediction
from langcbm.scoring.bundle import (
    ACTIVATION_RANGES_FILENAME,
    ADAPTER_DIRECTORY_NAME,
    CANARIES_FILENAME,
    Bundle,
    Manifest,
)
from langcbm.vlm.backends import VlmBackend
from langcbm.vlm.batching import (
    ImageResult,
    PreprocessedImage,
    add_color_texture_features,
    describe_batch,
    describe_in_batches,
)
from langcbm.vlm.outputs import ConditionalReadout, Readout, ReadoutName
from langcbm.vlm.settings import InferenceConfig, VlmServerSettings

if TYPE_CHECKING:
    from langcbm.vlm.backends.local import TrainedVlm

ConceptCorrections = Mapping[str, str | Iterable[str]]


class Model:
    """One version of a classifier. The VLM's back end is loaded on first use."""

    def __init__(self, bundle: Bundle, server: VlmServerSettings | None = None) -> None:
        """With `server`, the VLM runs on that server, and the readout is `generate`."""
        manifest = bundle.manifest
        if manifest.gate_failures:
            raise LangCBMError(
                f"Model {manifest.version} failed its quality gate, so it does not score. "
                + " ".join(manifest.gate_failures)
            )
        self.bundle = bundle
        self.schema = bundle.schema
        self.version = manifest.version
        self.content_hash = manifest.content_hash
        self.server = server
        self.readout_name, self._load_backend = _select_backend(bundle, server)
        self.validated_readout = manifest.readouts[self.readout_name]
        self._selective_classifier = bundle.load_selective_classifier(self.readout_name)

    @cached_property
    def backend(self) -> VlmBackend:
        return self._load_backend()

    @property
    def readout(self) -> Readout:
        return self.backend.readout

    @property
    def inference_config(self) -> InferenceConfig:
        """The configuration that actually runs. Reading it loads the back end.

        In contrast, `readout_name` names the readout whose calibration and thresholds apply.
        """
        return self.backend.config

    @cached_property
    def vlm(self) -> TrainedVlm:
        """The VLM's files, for exporting or benchmarking its weights."""
        return _open_trained_vlm(self.bundle)

    def predict(self, images: Iterable[ImageSource] | ImageSource) -> list[Prediction]:
        """Return one prediction for each path, file content or PIL image.

        An unreadable image gets the status `failed`.
        """
        if isinstance(images, str | bytes | os.PathLike | Image.Image):
            images = [images]
        return list(self.stream(images))

    def stream(self, images: Iterable[ImageSource]) -> Iterator[Prediction]:
        """Yield the predictions of `predict`, with at most two batches in memory."""
        for batch in describe_in_batches(self.readout, images, self.bundle.manifest.image):
            yield from self._predict_labels(batch)

    def predict_preprocessed(self, batch: Sequence[PreprocessedImage]) -> list[Prediction]:
        """Like `predict`, for a caller that preprocesses and batches the images itself."""
        return list(self._predict_labels(describe_batch(self.readout, batch)))

    def classify(self, descriptions: Iterable[str] | str) -> list[Prediction]:
        """Return one prediction for each description, without the VLM."""
        texts = [descriptions] if isinstance(descriptions, str) else descriptions
        return self._selective_classifier.classify(texts)

    def intervene(
        self,
        prediction: Prediction,
        corrections: ConceptCorrections,
        *,
        override_foreign: bool = False,
    ) -> Prediction:
        """Apply `corrections` to the description and classify it again, without the VLM.

        An out-of-distribution image's label stays withheld unless `override_foreign` is True.

        Raises:
            LangCBMError: for a group or value that is not in the schema.
        """
        fixed_values = self._parse_corrections(corrections)
        if not fixed_values and not (override_foreign and (prediction.foreign or prediction.label)):
            return prediction
        return self._selective_classifier.apply_intervention(
            prediction, fixed_values, ood_override=override_foreign
        )

    def reread(self, image: ImageSource, corrections: ConceptCorrections) -> Prediction:
        """Run the VLM again for the other groups, conditioned on the sentences of `corrections`.

        Raises:
            LangCBMError: for an unreadable image, or a group or value that is not in the schema.
        """
        fixed_values = self._parse_corrections(corrections)
        with open_source(image) as content:
            pixels = load_pixels(content, self.bundle.manifest.image)
        vlm_outputs = add_color_texture_features(
            self._get_conditional_readout().describe_images(pixels[None], fixed_values),
            [create_thumbnail(pixels)],
        )
        (prediction,) = self._selective_classifier.predict_labels(vlm_outputs, fixed_values)
        return replace(prediction, sha256=hash_source(content))

    def _get_conditional_readout(self) -> ConditionalReadout:
        if self.readout_name == "generate":
            raise LangCBMError(
                f"Rereading needs the one-pass readout, and {self.version} uses `generate`."
            )
        return cast("ConditionalReadout", self.readout)

    def _predict_labels(self, batch: Sequence[ImageResult]) -> Iterator[Prediction]:
        vlm_outputs = [result.vlm_output for result in batch if result.vlm_output]
        predictions = iter(self._selective_classifier.predict_labels(vlm_outputs))
        for result in batch:
            if result.vlm_output:
                prediction = next(predictions)
            else:
                prediction = Prediction("failed", result.reason, reason_code=result.reason_code)
            yield replace(prediction, sha256=result.sha256)

    def _parse_corrections(self, corrections: ConceptCorrections) -> Annotation:
        return {
            group: self.schema.parse_value(group, value) for group, value in corrections.items()
        }


def _select_backend(
    bundle: Bundle, server: VlmServerSettings | None
) -> tuple[ReadoutName, Callable[[], VlmBackend]]:
    """Return the validated readout to run, and a function that loads a back end for it.

    Each loader imports its back end, so that only the libraries of the selected one are needed.
    """
    if server is None:
        return bundle.manifest.readout, partial(_load_torch_backend, bundle)
    _require_validated_generate(bundle.manifest)
    return "generate", partial(_load_remote_backend, bundle, server)


def _load_torch_backend(bundle: Bundle) -> VlmBackend:
    with require_extra("vlm", "Scoring images"):
        from langcbm.vlm.backends.local import TorchBackend
    return TorchBackend(_open_trained_vlm(bundle), bundle.manifest.readout)


def _open_trained_vlm(bundle: Bundle) -> TrainedVlm:
    with require_extra("vlm", "Scoring images"):
        from langcbm.vlm.backends.local import TrainedVlm
    return TrainedVlm(
        bundle.resolve_base_directory(),
        bundle.directory / ADAPTER_DIRECTORY_NAME,
        bundle.directory / ACTIVATION_RANGES_FILENAME,
        bundle.manifest.vlm.prompt,
        bundle.manifest.image,
        bundle.schema,
    )


def _load_remote_backend(bundle: Bundle, server: VlmServerSettings) -> VlmBackend:
    from langcbm.vlm.backends.remote import RemoteBackend

    manifest, canaries_path = bundle.manifest, bundle.directory / CANARIES_FILENAME
    return RemoteBackend(server, manifest.vlm.prompt, manifest.image, bundle.schema, canaries_path)


def _require_validated_generate(manifest: Manifest) -> None:
    validated = manifest.readouts.get("generate")
    if validated is None or validated.gate_failures:
        reason = (
            " ".join(validated.gate_failures) if validated else "`describe.readouts` left it out."
        )
        raise LangCBMError(
            f"A VLM server generates, and model {manifest.version} did not pass its quality gate "
            f"with `generate`. {reason}"
        )
