import ast
import shutil
from pathlib import Path

import pytest

from langcbm.files import PACKAGE_DATA_DIRECTORY
from langcbm.hashing import hash_files
from langcbm.pipeline import fingerprint, paths
from langcbm.pipeline.fingerprint import compute_module_fingerprint, compute_script_fingerprint
from langcbm.project import run_stage

TRAINING_STAGES = {"train_sft", "train_grpo", "distil"}
READOUT_MODULES = ("langcbm.training.descriptions", "langcbm.vlm.backends.local")
TOY_FILES = {
    "__init__.py": "def load():\n    import langcbm.unrelated\n",
    "unrelated.py": "",
    "errors.py": "",
    "page.html.jinja": "",
    "stage.py": "from langcbm import errors\nfrom langcbm.toy import train\n",
    "toy/__init__.py": "from .loop import train\n",
    "toy/loop.py": "from ..losses.focal import GAMMA\nfrom . import steps\ndef train(): return 1\n",
    "toy/steps.py": "",
    "toy/unused.py": "",
    "toy/words.txt": "",
    "toy/lists/colours.txt": "",
    "toy/subpackage/__init__.py": "",
    "toy/subpackage/words.txt": "",
    "losses/__init__.py": "",
    "losses/focal.py": "GAMMA = 2\n",
}


def append_statement(*files):
    assert files
    for path in files:
        path.write_text(path.read_text() + "\nEDITED = 1\n")


@pytest.fixture
def toy_package(tmp_path, monkeypatch):
    for name, text in TOY_FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(fingerprint, "_PACKAGE_DIRECTORY", tmp_path)
    return tmp_path


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A copy of LangCBM's source, and a project in the working directory."""
    copy = tmp_path / "site-packages" / "langcbm"
    shutil.copytree(
        fingerprint._PACKAGE_DIRECTORY, copy, ignore=shutil.ignore_patterns("__pycache__")
    )
    monkeypatch.setattr(fingerprint, "_PACKAGE_DIRECTORY", copy)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(PACKAGE_DATA_DIRECTORY / paths.SCRIPTS, paths.SCRIPTS)
    shutil.copyfile(paths.SCRIPTS / "presets/lines/concepts.yaml", paths.SCHEMA)
    paths.PARAMS.write_text("name: lines\n")
    run_stage("fingerprint")
    return copy


def find_changed_stages():
    previous = hash_files(paths.FINGERPRINTS)
    run_stage("fingerprint")
    return {name for name, _ in hash_files(paths.FINGERPRINTS).items() - previous.items()}


@pytest.mark.parametrize(
    ("name", "is_covered"),
    [
        ("toy/__init__.py", True),
        ("toy/loop.py", True),  # re-exported
        ("toy/steps.py", True),
        ("losses/focal.py", True),
        ("errors.py", True),
        ("toy/words.txt", True),
        ("toy/lists/colours.txt", True),
        ("toy/unused.py", False),
        ("toy/subpackage/words.txt", False),
        ("unrelated.py", False),
        ("page.html.jinja", False),
    ],
)
def test_module_fingerprint_covers_exactly_the_reached_files(toy_package, name, is_covered):
    previous = compute_module_fingerprint("langcbm.stage")
    append_statement(toy_package / name)
    assert (compute_module_fingerprint("langcbm.stage") != previous) == is_covered


def test_module_fingerprint_skips_excluded_packages(toy_package):
    def compute_fingerprints():
        return [
            compute_module_fingerprint("langcbm.stage", excluded_packages=excluded)
            for excluded in [(), ("langcbm.losses",), ("langcbm.loss",)]
        ]

    previous = compute_fingerprints()
    append_statement(toy_package / "losses/focal.py")
    changes = [old != new for old, new in zip(previous, compute_fingerprints(), strict=True)]
    assert changes == [True, False, True]


def test_module_fingerprint_rejects_unknown_module(toy_package):
    with pytest.raises(ModuleNotFoundError, match=r"langcbm\.toy\.renamed"):
        compute_module_fingerprint("langcbm.toy.renamed")


@pytest.mark.parametrize(
    ("source", "is_equal"),
    [
        (
            '"""Doc."""\nA = "x"  # Why.\n"""Doc."""\n\ndef f(b=0):\n  """Doc."""\n  return (b)',
            True,
        ),
        ("A = 'y'\ndef f(b=0): return b", False),
        ("A = 'x'\ndef f(b=False): return b", False),
        ("A = 'x'\ndef f(b=None): return b", False),
        ("A = 'x'\ndef f(b=0): return 'b'", False),
        ("not Python", False),
        ("def (", False),
    ],
)
def test_script_fingerprint_ignores_only_comments_docstrings_and_layout(tmp_path, source, is_equal):
    script = tmp_path / "script.py"
    script.write_text("A = 'x'\ndef f(b=0): return b")
    previous = compute_script_fingerprint(script)
    script.write_text(source)
    assert (compute_script_fingerprint(script) == previous) == is_equal


def test_syntax_hash_ignores_an_empty_field_from_a_later_python():
    (function,) = statements = ast.parse("def f(): return 1").body
    previous = fingerprint._summarize_statements(statements, "")
    function._fields, function.new_field = (*function._fields, "new_field"), []
    assert fingerprint._summarize_statements(statements, "") == previous


def test_scoring_and_classifier_edits_do_not_rerun_training(package):
    readout_fingerprint = compute_module_fingerprint(*READOUT_MODULES)
    append_statement(
        *package.glob("deploy/**/*.py"),
        *package.glob("review/*.py"),
        *package.glob("scoring/model.py"),
        *package.glob("bottleneck/intervention*.py"),
        *package.glob("*/classifier.py"),
        package / "page.html.jinja",
    )
    changed_stages = find_changed_stages()
    assert changed_stages >= {"score", "fit_classifier", "evaluate", "validate"}
    assert not changed_stages & TRAINING_STAGES
    assert compute_module_fingerprint(*READOUT_MODULES) == readout_fingerprint

    append_statement(package / "images/preprocessing.py")
    assert find_changed_stages() >= {"train_sft", "train_grpo", "describe"}


def test_editing_one_stage_changes_only_its_fingerprint(package):
    stages = package / "pipeline/stages.py"
    for old, new, expected in [
        ("scores nothing", "scores no image", {"score"}),
        ("_IMAGE_COUNT = 64", "_IMAGE_COUNT = 32", {"describe"}),
        ("settings.prompt,", "settings.prompt.strip(),", {"choose_adapter", "describe"}),
    ]:
        stages.write_text(stages.read_text().replace(old, new))
        assert find_changed_stages() == expected

    append_statement(paths.SCRIPTS / "verbalize.py")
    Path("pipelines/custom.py").write_text("import langcbm.data.lines")
    assert find_changed_stages() == {"verbalize", "custom"}
    append_statement(package / "data/lines.py")
    assert "custom" in find_changed_stages()
