import os
from pathlib import Path

import pytest


@pytest.fixture
def real_data():
    if "LANGCBM_DATA" not in os.environ:
        pytest.skip("LANGCBM_DATA is not set")
    return Path(os.environ["LANGCBM_DATA"])
