"""What every training run has in common: SFT, GRPO and the baselines' vision encoder.

That is the backbone's preparation, the optimizer, gradient clipping and data loading; and, for
runs on transformers' `Trainer`, its options, metric logging, checkpoints and multi-GPU launch.
"""

import json
import os
import shutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainerState

from langcbm.images.preprocessing import ImageSettings
from langcbm.training.settings import OptimizationSettings
from langcbm.training.sft.config import SftSettings
from langcbm.vlm.backbone import Backbone
from langcbm.vlm.hardware import get_dtype, get_gpu_count, has_cuda, use_cpu_eager_attention
from langcbm.vlm.settings import VlmSettings

MAX_GRADIENT_NORM = 1.0
_GPU_DATALOADER_WORKER_COUNT = 4

_METRIC_NAMES = {
    "loss": "train_loss",
    "eval_loss": "validation_loss",
    "learning_rate": "learning_rate",
    "reward": "reward",
    "kl": "kl",
    "frac_reward_zero_std": "tied_share",
    "cut_off": "cut_off_share",
    "tokens": "tokens",
}
"""From the trainer's log keys to the names under which the metrics are stored."""
_PROGRESS_BAR_METRICS = ("train_loss", "validation_loss", "reward", "kl")

MetricLogger = Callable[..., None]
"""Called with a step and its metrics, and with the text `samples` if the step logged any."""


def load_training_backbone(vlm: VlmSettings, image_settings: ImageSettings) -> Backbone:
    backbone = Backbone.load(vlm.resolve_directory(), vlm.prompt, image_settings)
    if not has_cuda():
        use_cpu_eager_attention(backbone.model)
    return backbone


def build_adapter_optimizer(
    parameter_groups: list[dict[str, Any]], settings: SftSettings
) -> torch.optim.Optimizer:
    weight_decay = settings.weight_decay
    if settings.optimizer == "adamw":
        return torch.optim.AdamW(parameter_groups, weight_decay=weight_decay, fused=True)
    return torch.optim.Muon(
        parameter_groups, weight_decay=weight_decay, momentum=0.9, adjust_lr_fn="match_rms_adamw"
    )


def get_dataloader_options() -> dict[str, Any]:
    """Return `DataLoader` arguments. On a GPU, workers decode images ahead of the training step."""
    if not has_cuda():
        return {"num_workers": 0, "multiprocessing_context": None}
    # Fork, because a collator holds the model, which must not be pickled.
    return {"num_workers": _GPU_DATALOADER_WORKER_COUNT, "multiprocessing_context": "fork"}


def build_trainer_options(
    settings: OptimizationSettings, checkpoint_directory: Path
) -> dict[str, Any]:
    """Return the `TrainingArguments` fields that SFT and GRPO set in the same way."""
    return {
        "output_dir": str(checkpoint_directory),
        "use_cpu": not has_cuda(),
        "bf16": get_dtype() == torch.bfloat16,
        "activation_checkpointing": settings.activation_checkpointing,
        "num_train_epochs": 1,  # the targets contain every epoch, already shuffled
        "learning_rate": settings.learning_rate,
        "weight_decay": settings.weight_decay,
        "max_grad_norm": MAX_GRADIENT_NORM,
        "lr_scheduler_type": settings.schedule,
        "warmup_steps": settings.warmup,
        "save_total_limit": 2,
        "disable_tqdm": True,
        "report_to": "none",
        "seed": settings.seed,
    }


def run_trainer(trainer: Trainer, log: MetricLogger, metric_prefix: str = "") -> None:
    """Train with a progress bar, resuming from the last checkpoint if there is one.

    `metric_prefix` starts each name that is passed to `log`, to distinguish the stages of a run.
    """
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(_ProgressCallback(log, metric_prefix))
    trainer.train(resume_from_checkpoint=find_last_checkpoint(Path(str(trainer.args.output_dir))))


def write_history(states: Mapping[str, TrainerState], directory: Path) -> None:
    """Write `history.json`, which can restore an MLflow store. `states` is keyed by prefix."""
    history = [
        {"step": entry["step"], "metrics": metrics, **_get_samples(entry)}
        for prefix, state in states.items()
        for entry in state.log_history
        if (metrics := _get_metrics(entry, prefix))
    ]
    (directory / "history.json").write_text(json.dumps(history, indent=1))


def prepare_checkpoint_directory(root: Path, inputs_hash: str) -> Path:
    """Return this run's directory, and delete those of runs with another `inputs_hash`."""
    directory = root / inputs_hash[:16]
    for stale_directory in set(root.glob("*")) - {directory}:
        shutil.rmtree(stale_directory, ignore_errors=True)  # several processes may race here
    return directory


def find_last_checkpoint(directory: Path) -> str | None:
    """Return the newest complete checkpoint.

    The trainer writes `trainer_state.json` last, so a checkpoint is complete if that file parses.
    """
    checkpoints = {}
    for state_path in directory.glob("checkpoint-*/trainer_state.json"):
        try:
            checkpoints[json.loads(state_path.read_bytes())["global_step"]] = str(state_path.parent)
        except ValueError:
            continue
    return checkpoints[max(checkpoints)] if checkpoints else None


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def relaunch_distributed() -> None:
    """With several GPUs, replace this process by the same command under `accelerate launch`."""
    gpu_count = get_gpu_count()
    if gpu_count > 1 and "RANK" not in os.environ:
        launch = ["-m", "accelerate.commands.launch", "--multi_gpu", f"--num_processes={gpu_count}"]
        os.execv(sys.executable, [sys.executable, *launch, *sys.orig_argv[1:]])


class _ProgressCallback(TrainerCallback):
    """Shows a progress bar with the latest metrics, and passes the metrics to `log`."""

    def __init__(self, log: MetricLogger, metric_prefix: str) -> None:
        self._log, self._prefix = log, metric_prefix
        self._postfix: dict[str, float] = {}

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        # Resuming starts a new MLflow run, so replay the checkpoint's history for complete curves.
        for entry in state.log_history if state.is_world_process_zero else ():
            self._log_entry(int(entry["step"]), entry)
        self._bar = tqdm(
            desc=f"{'Resuming' if state.global_step else 'Training'} {self._prefix}".rstrip("_ "),
            initial=state.global_step,
            total=state.max_steps,
            unit="step",
            smoothing=0.02,
            mininterval=2,
            disable=not state.is_world_process_zero,
        )

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        self._bar.update()

    def on_log(self, args: Any, state: TrainerState, control: Any, **event: Any) -> None:
        if state.is_world_process_zero:
            self._log_entry(state.global_step, event["logs"])
            self._bar.set_postfix(self._postfix, refresh=False)

    def on_train_end(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        self._bar.close()

    def _log_entry(self, step: int, entry: Mapping[str, Any]) -> None:
        if metrics := _get_metrics(entry):
            self._log(step, _get_metrics(entry, self._prefix), **_get_samples(entry))
            self._postfix |= {key: metrics[key] for key in _PROGRESS_BAR_METRICS if key in metrics}


def _get_metrics(entry: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    return {prefix + name: float(entry[key]) for key, name in _METRIC_NAMES.items() if key in entry}


def _get_samples(entry: Mapping[str, Any]) -> dict[str, str]:
    return {"samples": entry["samples"]} if "samples" in entry else {}
