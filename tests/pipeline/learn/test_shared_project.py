"""Two clones of one project and a directory remote, with real git and DVC."""

import shutil
import subprocess
from contextlib import chdir

import pytest
from dvc.repo import Repo

from langcbm.data.confirmed import StoredCases
from langcbm.errors import LangCBMError
from langcbm.pipeline import case_store, paths
from langcbm.pipeline.repository import require_pulled_data
from tests.pipeline.learn.reviewed_project import ReviewFixture, make_image
from tests.pipeline.learn.test_with_dvc import run_dvc_command

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:dvc")


def run_git(project, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    command = ["git", *identity, *arguments]
    return subprocess.run(command, cwd=project, check=True, capture_output=True, text=True).stdout


def run_dvc(project, method, *arguments):
    """In this process, which saves DVC's start-up time."""
    with chdir(project), Repo() as repo:
        getattr(repo, method)(*arguments)


def publish_data(project):
    run_git(project, "add", "--all")
    run_git(project, "commit", "-m", "Update the data")
    run_dvc(project, "push", "data.dvc")


def edit_table(project, old, new):
    table = project / "data/labels.csv"
    table.write_text(table.read_text().replace(old, new, 1))


def read_case_paths(project):
    return [
        case.path for case in StoredCases.from_directory(project / case_store.CASES_DIRECTORY).cases
    ]


@pytest.fixture
def clone(project, tmp_path, monkeypatch):
    """A colleague's clone of `project`, with the first version of the data."""
    monkeypatch.setattr(
        case_store, "track_with_dvc", lambda root, path: run_dvc(root, "add", str(path))
    )
    monkeypatch.setattr(case_store, "find_uncommitted_files", lambda *_: [])
    with (project / ".dvc/config").open("a") as config:
        config.write(f"    remote = shared\n['remote \"shared\"']\n    url = {tmp_path}/remote\n")
    publish_data(project)
    run_git(tmp_path, "clone", str(project), "clone")
    run_dvc(tmp_path / "clone", "pull", "data.dvc")
    shutil.copytree(project / paths.OUTPUTS, tmp_path / "clone" / paths.OUTPUTS)
    return tmp_path / "clone"


@pytest.fixture
def entry(review, project, clone):
    """Confirms a case in `project`. `clone` has run `git pull`, but not `dvc pull`."""
    review.add("a.png", make_image(100))
    entry = review.correct("a.png", bar="no", patient="p")
    review.learn()
    publish_data(project)
    run_git(clone, "pull")
    return entry


def test_repro_after_git_pull_fails_until_dvc_pull(entry, clone):
    error = run_dvc_command(clone, "repro", exit_code=255)
    assert "has not been pulled" in error
    assert "Run `dvc pull`" in error
    assert run_git(clone, "status", "--short", "data.dvc") == ""  # DVC had rewritten it

    run_dvc(clone, "pull", "data.dvc")
    require_pulled_data(clone)
    assert read_case_paths(clone) == ["a.png"]


def test_edit_or_learn_cannot_drop_fetched_cases(entry, clone, tmp_path):
    run_dvc(clone, "fetch", "data.dvc")
    edit_table(clone, "sky", "barred")
    with pytest.raises(LangCBMError, match="missing or out of date: 1"):
        require_pulled_data(clone)

    run_dvc(clone, "add", "data")  # rewrites data.dvc, as `dvc repro` does
    other_review = ReviewFixture(tmp_path / "other review", clone)
    other_review.add("b.png", make_image(101))
    other_review.correct("b.png", bar="no", patient="q")
    with pytest.raises(LangCBMError, match="missing or out of date: 1"):
        other_review.learn()

    run_dvc(clone, "add", "data")  # the override that the message gives
    run_git(clone, "add", "data.dvc")
    require_pulled_data(clone)


def test_withdrawal_is_accepted_and_stale_clone_cannot_revert_it(entry, review, project, clone):
    run_dvc(clone, "pull", "data.dvc")
    review.undo(entry)
    assert review.learn().get_paths("Withdrawn") == ["a.png"]
    require_pulled_data(project)

    publish_data(project)
    run_git(clone, "pull")
    run_dvc(clone, "fetch", "data.dvc")
    with pytest.raises(LangCBMError, match="missing or out of date: 1"):
        require_pulled_data(clone)
    run_dvc(clone, "checkout", "data.dvc")
    require_pulled_data(clone)
    assert read_case_paths(clone) == []


def test_table_edit_is_accepted_and_stale_clone_cannot_revert_it(project, clone):
    require_pulled_data(clone)
    edit_table(project, "0.png,sky", "0.png,barred")
    require_pulled_data(project)
    run_dvc(project, "add", "data")
    publish_data(project)
    edit_table(project, "0.png,barred", "0.png,sky")  # back to an earlier version
    require_pulled_data(project)
    shutil.rmtree(project / ".dvc/cache")  # as `dvc gc` may
    require_pulled_data(project)

    run_git(clone, "pull")
    run_dvc(clone, "fetch", "data.dvc")
    with pytest.raises(LangCBMError, match="that version changed, and the files did not"):
        require_pulled_data(clone)
