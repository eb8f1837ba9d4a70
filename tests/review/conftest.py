from contextlib import ExitStack
from pathlib import Path

import pytest

import langcbm
from langcbm.files import PACKAGE_DATA_DIRECTORY
from langcbm.prediction import Prediction
from tests.review.scored import (
    make_model_directory,
    make_vlm_output,
    mark_as_ood,
    predict_from_outputs,
    write_scored_results,
)
from tests.review.server import SKY_CONCEPTS, ReviewServer


def classify_shape(annotation):
    if annotation["bar"] == "yes":
        return "barred"
    return "leaf" if annotation["colour"] == "light green" else "sky"


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    schema_file = Path(__file__).parents[1] / "shapes.yaml"
    return langcbm.load(
        make_model_directory(tmp_path_factory.mktemp("shapes"), schema_file, classify_shape)
    )


@pytest.fixture(scope="session")
def cub_model(tmp_path_factory):
    """A model with CUB's 28 any-of groups."""
    schema_file = PACKAGE_DATA_DIRECTORY / "pipelines/presets/cub/concepts.yaml"

    def classify_bird(annotation):
        return "wren" if "brown" in annotation["wing_color"] else "gull"

    return langcbm.load(
        make_model_directory(tmp_path_factory.mktemp("cub_model"), schema_file, classify_bird)
    )


@pytest.fixture(scope="session")
def predictions(model):
    """One prediction for each row from `CERTAIN_ROW` to `FAILED_ROW`, by path."""
    certain, uncertain, incomplete = predict_from_outputs(
        model,
        make_vlm_output(model.schema, SKY_CONCEPTS),
        make_vlm_output(model.schema, SKY_CONCEPTS, lambda group, _: 0.1 if group == "bar" else 3),
        make_vlm_output(model.schema, {"colour": "blue", "spots": ()}),
    )
    return {
        "certain.png": certain,
        "ward/uncertain.png": uncertain,
        "ood.png": mark_as_ood(certain),
        "incomplete.png": incomplete,
        "failed.png": Prediction("failed", "damaged"),
    }


@pytest.fixture
def results(tmp_path, model, predictions):
    return write_scored_results(tmp_path / "results.csv", model, predictions, {"site": [*"aabbc"]})


@pytest.fixture
def start_server():
    with ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(ReviewServer(*arguments, **options))


@pytest.fixture
def server(start_server, results):
    return start_server(results)
