"""LoRA adapters: the LoRA targets (PEFT's `target_modules`), and adding and saving an adapter."""

from pathlib import Path
from typing import Literal, Self

from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from pydantic import Field, model_validator

from langcbm.serialization import StrictModel
from langcbm.vlm.backbone import Backbone
from langcbm.vlm.settings import VlmSettings

_LoraTargets = Literal["all", "attention", "paper", "none"]

_LORA_TARGET_PATTERNS: dict[_LoraTargets, str] = {
    "all": r"(\w+_proj|fc1|fc2)",
    "attention": r"(q|k|v|o|out)_proj",
    # The paper's four names miss the vision encoder's output projection, which is `out_proj`.
    "paper": r"(q|k|v|o)_proj",
}
"""The LoRA targets that each value of `lora.vision` and `lora.language` selects."""


class LoraSettings(StrictModel):
    """The `lora` section of params.yaml."""

    rank: int = Field(gt=0)
    alpha: int = Field(gt=0)
    vision: _LoraTargets
    language: _LoraTargets
    connector: bool

    @model_validator(mode="after")
    def _check_has_targets(self) -> Self:
        if self.vision == self.language == "none" and not self.connector:
            raise ValueError("vision, language and connector are all off, so nothing would train")
        return self


def add_adapter(backbone: Backbone, settings: LoraSettings) -> PeftModel:
    """Add a new, trainable adapter to `backbone.model` in place."""
    target_modules = _build_lora_target_pattern(backbone, settings)
    config = LoraConfig(r=settings.rank, lora_alpha=settings.alpha, target_modules=target_modules)
    model = get_peft_model(backbone.model, config)
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            layer.cast_input_dtype_enabled = False  # autocast would cast the input back
    return model


def save_adapter(model: PeftModel, base: VlmSettings, directory: Path) -> None:
    config = model.peft_config["default"]
    # PEFT would record this machine's cache directory, and no revision.
    config.base_model_name_or_path = Path(base.base).name if base.is_local else base.base
    config.revision = None if base.is_local else base.revision
    # Under GRPO the model also holds a frozen adapter, the reference of the KL penalty.
    model.save_pretrained(
        str(directory), selected_adapters=["default"], save_embedding_layers=False
    )
    (directory / "README.md").unlink()


def _build_lora_target_pattern(backbone: Backbone, settings: LoraSettings) -> str:
    """Return one regex, since PEFT saves a list of names in a nondeterministic order."""
    architecture = backbone.architecture
    names = architecture.submodule_names
    targets_by_submodule = {names.vision: settings.vision, names.language: settings.language}
    patterns = [
        rf"{submodule}\..*\.{_LORA_TARGET_PATTERNS[targets]}"
        for submodule, targets in targets_by_submodule.items()
        if targets != "none"
    ]
    if settings.connector:
        patterns.append(rf"{names.connector}\.{architecture.connector_layer_pattern}")
    return rf"model\.({'|'.join(patterns)})"
