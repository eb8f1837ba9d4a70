"""Builds the extractor's directory: the exact matcher, and the free-form matcher if enabled."""

import shutil
from pathlib import Path

from langcbm.bottleneck.distilled import ENCODER_FILENAME, TOKENIZER_FILENAME
from langcbm.bottleneck.extractor import (
    EXTRACTOR_CONFIG_FILENAME,
    EXTRACTOR_FILENAME,
    DistilledMatcherConfig,
    FreeFormConfig,
)
from langcbm.bottleneck.extractor_graph import export_extractor
from langcbm.bottleneck.judge.settings import JudgeSettings
from langcbm.concepts.claims import Claims
from langcbm.concepts.schema import Schema
from langcbm.training.settings import ExtractorSettings


def build_extractor(
    schema: Schema,
    settings: ExtractorSettings,
    output_directory: Path,
    judgments: Claims | None = None,
    judge: JudgeSettings | None = None,
) -> None:
    """The kind `distilled` also trains on `judgments`. The kind `judge` requires `judge`."""
    output_directory.mkdir(parents=True)
    (output_directory / EXTRACTOR_FILENAME).write_bytes(export_extractor(schema))
    if settings.kind == "distilled":
        _distill_matcher(schema, settings, judgments or {}, output_directory)
        config = FreeFormConfig(placer=DistilledMatcherConfig(threshold=settings.threshold))
        config.write_json(output_directory / EXTRACTOR_CONFIG_FILENAME)
    elif settings.kind == "judge":
        config = FreeFormConfig.parse({"placer": judge}, "extractor.kind is `judge`")
        config.write_json(output_directory / EXTRACTOR_CONFIG_FILENAME)


def _distill_matcher(
    schema: Schema, settings: ExtractorSettings, judgments: Claims, output_directory: Path
) -> None:
    # Imported lazily: the other kinds of extractor do not need torch.
    import torch

    from langcbm.training.distillation.lexicon import Lexicon
    from langcbm.training.distillation.tagger import Tagger, export_tagger, load_encoder
    from langcbm.training.distillation.train import select_pseudo_labels, train_tagger

    lexicon = Lexicon(schema)
    encoder, tokenizer = load_encoder(settings.resolve_encoder_directory(), settings.layers)
    torch.manual_seed(settings.seed)
    tagger = Tagger(encoder, tokenizer, lexicon)
    train_tagger(tagger, tokenizer, lexicon, select_pseudo_labels(judgments, lexicon), settings)
    export_tagger(tagger, lexicon, output_directory / ENCODER_FILENAME)
    shutil.copyfile(
        settings.resolve_encoder_directory() / "tokenizer.json",
        output_directory / TOKENIZER_FILENAME,
    )
