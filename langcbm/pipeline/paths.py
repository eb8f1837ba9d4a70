"""The path of each file in a project. dvc.yaml names the same paths."""

from pathlib import Path

from langcbm.serialization import PARAMS_PATH

PARAMS = PARAMS_PATH
SCHEMA = Path("concepts.yaml")
DATA = Path("data")
SCRIPTS = Path("pipelines")
CHECKSUMS = SCRIPTS / "checksums.json"

OUTPUTS = Path("outputs")
FINGERPRINTS = OUTPUTS / "fingerprints"
RESOLVED_PARAMS = OUTPUTS / "settings.yaml"
PREPARED = OUTPUTS / "prepared"
EXAMPLES = PREPARED / "examples.parquet"
SAMPLE = OUTPUTS / "sample"
TARGETS = OUTPUTS / "targets.parquet"
CHECKS = OUTPUTS / "checks"
CHECKPOINTS = OUTPUTS / "checkpoints"
SFT_ENABLED = OUTPUTS / "sft_wanted.json"
SFT = OUTPUTS / "sft"
SFT_ADAPTER = SFT / "adapter"
SFT_LOSSES = SFT / "validation_loss.csv"
SFT_HASH = SFT / "inputs.sha256"
GRPO = OUTPUTS / "grpo"
GRPO_ADAPTER = GRPO / "adapter"
JUDGMENTS = GRPO / "verdicts.json"
EXTRACTOR = OUTPUTS / "extractor"
ADAPTER = OUTPUTS / "adapter"
ADAPTER_SELECTION = OUTPUTS / "choice" / "choice.json"
ADAPTER_SELECTION_METRICS = OUTPUTS / "choice" / "metrics.json"
DESCRIPTIONS = OUTPUTS / "descriptions"
TRAINING_DESCRIPTIONS = DESCRIPTIONS / "train.parquet"
ACTIVATION_RANGES = DESCRIPTIONS / "ranges.safetensors"
CANARIES = DESCRIPTIONS / "canaries.json"
CLASSIFIER = OUTPUTS / "classifier"
MODEL = OUTPUTS / "model"
EVALUATION = OUTPUTS / "evaluation"
REGISTERED = OUTPUTS / "registered.json"
SCORES = OUTPUTS / "scores"

STUDIES = OUTPUTS / "studies"
STUDY_CACHE = STUDIES / "cache"
STUDY_REPORT = STUDIES / "report.html"
