"""The shipped presets: the files that hold their settings, and the reader of each download."""

from pathlib import Path

from langcbm.data.downloads.awa2 import read_awa2
from langcbm.data.downloads.cub import read_cub
from langcbm.data.downloads.derm7pt import read_derm7pt
from langcbm.data.downloads.download import DownloadedDataset
from langcbm.data.downloads.isic import read_isic
from langcbm.files import PACKAGE_DATA_DIRECTORY
from langcbm.pipeline import paths
from langcbm.serialization import STUDY_PARAMS_PATH

PRESETS_DIRECTORY = PACKAGE_DATA_DIRECTORY / "pipelines" / "presets"
PRESET_NAMES = ("lines", "wbcatt", "cub", "awa2", "isic", "derm7pt")
RECIPE_NAMES = ("cpu", "paper")

_SKIN_PRESETS = ("isic", "derm7pt")
_CONVERT_COMMAND = "langcbm convert microsoft/llava-med-v1.5-mistral-7b ../llava-med"


def get_preset_schema_path(preset: str) -> Path:
    return PRESETS_DIRECTORY / preset / paths.SCHEMA


def list_params_files(preset: str | None, recipe: str) -> list[Path]:
    """Return the layers of a project's settings, lowest first. `preset` is None for a table."""
    layers = [PACKAGE_DATA_DIRECTORY / paths.PARAMS, PACKAGE_DATA_DIRECTORY / STUDY_PARAMS_PATH]
    if preset not in ("lines", "wbcatt"):
        layers.append(PRESETS_DIRECTORY / "table" / paths.PARAMS)
    if preset is not None:
        layers.append(PRESETS_DIRECTORY / preset / paths.PARAMS)
    if recipe == "paper":
        layers += [
            PRESETS_DIRECTORY / "paper.yaml",
            *PRESETS_DIRECTORY.glob(f"{preset}/paper.yaml"),
        ]
        layers += [PRESETS_DIRECTORY / "paper_skin.yaml"] if preset in _SKIN_PRESETS else []
    return layers


def list_setup_commands(preset: str | None, recipe: str) -> list[str]:
    return [_CONVERT_COMMAND] if recipe == "paper" and preset in _SKIN_PRESETS else []


def read_preset_download(preset: str, directory: Path, concepts: Path | None) -> DownloadedDataset:
    """Read the download of a preset whose data `init` converts to a table."""
    match preset:
        case "cub":
            return read_cub(directory, get_preset_schema_path(preset))
        case "awa2":
            return read_awa2(directory, get_preset_schema_path(preset), concepts)
        case "isic":
            return read_isic(directory, concepts)
        case "derm7pt":
            return read_derm7pt(directory, get_preset_schema_path(preset))
    raise ValueError(f"the preset {preset} has no download that becomes a table")
