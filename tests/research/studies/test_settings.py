import re

import pytest

from langcbm.errors import LangCBMError
from langcbm.files import PACKAGE_DATA_DIRECTORY
from langcbm.research.studies.settings import StudySettings
from langcbm.serialization import read_params

SECTION = read_params(PACKAGE_DATA_DIRECTORY / "params.yaml")["studies"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"models": ["cbm"]}, "models.0: must be one of black-box, .*sft/generate.*got 'cbm'"),
        ({"corrupted_models": ["black-box"]}, "corrupted_models.0: must be one of"),
        ({"modes": ["cem"]}, "modes.0: must be one of sft"),
        ({"seeds": [1, 1]}, "seeds: something is listed twice"),
        ({"seeds": []}, "seeds: "),
        ({"corruption": [50]}, "corruption.0: .*got 50"),
    ],
)
def test_invalid_setting_is_reported_by_name(change, message):
    with pytest.raises(LangCBMError, match=message):
        StudySettings.parse(SECTION | change, "params.yaml")


def test_every_setting_is_a_dependency_of_some_stage():
    stages = (PACKAGE_DATA_DIRECTORY / "pipelines/studies/dvc.yaml").read_text()
    watched = set(re.findall(r"studies\.(\w+)[,\]]", stages))
    assert watched == SECTION.keys() == StudySettings.model_fields.keys()
