import shutil

import pytest

from langcbm.pipeline.init import init_project
from tests.pipeline.learn import reviewed_project
from tests.tiny import SCHEMA_FILE


@pytest.fixture(scope="session")
def template_project(tmp_path_factory):
    project = tmp_path_factory.mktemp("project")
    init_project(project, table=reviewed_project.write_table(tmp_path_factory.mktemp("table")))
    shutil.copyfile(SCHEMA_FILE, project / "concepts.yaml")
    reviewed_project.run_prepare(project)
    return project


@pytest.fixture
def project(template_project, tmp_path):
    return shutil.copytree(template_project, tmp_path / "project")


@pytest.fixture
def review(project, tmp_path):
    return reviewed_project.ReviewFixture(tmp_path / "review", project)
