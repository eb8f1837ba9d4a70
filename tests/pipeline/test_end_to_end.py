"""The real DVC pipeline, on a user's table and a tiny model, from a wheel in a new environment.

The tests use one project, and run in order.
"""

import csv
import json
import os
import random
import re
import shutil
import site
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from ruamel.yaml import YAML

from tests import no_network
from tests.dicom_files import PATIENT_NAME, make_dicom
from tests.review.reviewed import append_correction
from tests.tiny import IMAGE_SIZE, PROMPT, draw_image
from tests.tiny_encoder import make_encoder

CHECKOUT = Path(__file__).parents[2]
ALWAYS_CHANGED = ["fingerprint", "register"]
REVISION = "a" * 40


@dataclass
class Project:
    directory: Path
    venv: Path
    outputs: list = field(default_factory=list)
    connecting_commands: list = field(default_factory=list)
    variables: dict = field(default_factory=dict)

    def run(self, *command, exit_code=0):
        """Run `command` as a user who has not activated the environment."""
        # Without LangCBM's variables, or `CI`, under which some libraries disable telemetry.
        environment = {"PATH": os.defpath, "HOME": str(self.venv), "OMP_NUM_THREADS": "1"}
        environment |= self.variables
        program = ["python", "-m", "dvc"] if command[0] == "dvc" else [command[0]]
        line, counters = (
            [self.venv / "bin" / program[0], *program[1:], *command[1:]],
            self.venv / "ip",
        )
        process = subprocess.run(
            no_network.build_isolated_command(line, counters)
            if no_network.can_isolate_network()
            else line,
            cwd=self.directory,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.outputs.append(process.stdout)
        if no_network.can_isolate_network() and no_network.count_connection_attempts(counters):
            self.connecting_commands.append(command)
        assert process.returncode == exit_code, process.stdout
        return process.stdout

    def repro(self, *options):
        """Return the stages that ran."""
        return re.findall(r"Running stage '(\w+)'", self.run("dvc", "repro", *options))

    def find_stale_stages(self):
        """Return the stages whose inputs have changed."""
        self.repro("fingerprint")
        return json.loads(self.run("dvc", "status", "--json", "dvc.yaml")).keys() - ALWAYS_CHANGED

    def set_params(self, **sections):
        yaml = YAML()
        params = yaml.load(self.directory / "params.yaml")
        for name, values in sections.items():
            params[name].update(values)
        yaml.dump(params, self.directory / "params.yaml")

    def read_output(self, name):
        return json.loads((self.directory / "outputs" / name).read_text())

    @contextmanager
    def append_text(self, name, text):
        """Append a line to a file of the project or of the installed package, for one block."""
        (path,) = [*self.venv.glob(f"lib/*/site-packages/{name}"), *self.directory.glob(name)]
        original = path.read_text()
        path.write_text(f"{original}{text}\n")
        try:
            yield
        finally:
            path.write_text(original)


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    """An environment that has the wheel, and imports its dependencies from this one."""
    directory = tmp_path_factory.mktemp("installed")
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", directory, CHECKOUT]
    subprocess.run(build, check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", directory / "venv"], check=True)
    pip = [sys.executable, "-m", "pip", "--python", directory / "venv/bin/python", "install"]
    subprocess.run(
        [*pip, "--no-deps", "--no-compile", "--no-index", *directory.glob("*.whl")], check=True
    )
    (packages,) = directory.glob("venv/lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    return directory / "venv"


def convert_to_dicom(image, directory):
    with Image.open(image) as decoded:
        (file := directory / f"IM{Path(image).stem}").write_bytes(make_dicom(np.asarray(decoded)))
    return file


def get_cache_directory(name, venv):
    """Return a model's directory in the Hugging Face cache."""
    return venv / f".cache/huggingface/hub/models--tiny--{name}/snapshots/{REVISION}"


@pytest.fixture(scope="module")
def project(venv, tiny_bases, tiny_examples, tmp_path_factory):
    home = tmp_path_factory.mktemp("a user's files")
    with (home / "labels.csv").open("w", newline="", encoding="utf-8-sig") as file:
        table = csv.writer(file, delimiter=";")
        table.writerow(["Image", "Diagnosis", "Ground colour", "Bar", "Spots", "Sex"])
        for n, example in enumerate(tiny_examples):
            colour, bar, spots = example.annotation.values()
            spots = "|".join(spots) or "none"
            image = example.image if n % 3 else convert_to_dicom(example.image, home)
            table.writerow([image, example.label, colour, bar, spots, "FM"[n % 2]])
    project = Project(home, venv)
    project.run("langcbm", "init", "shapes", "--table", "labels.csv")
    project.directory = home / "shapes"
    shutil.copytree(tiny_bases["smolvlm"], get_cache_directory("vlm", venv))
    make_encoder(get_cache_directory("encoder", venv))
    project.set_params(
        vlm={"base": "tiny/vlm", "revision": REVISION, "prompt": PROMPT},
        extractor={"encoder": "tiny/encoder", "revision": REVISION, "layers": 2, "steps": 20},
        image={"size": IMAGE_SIZE},
        targets={"epochs": 8},
        sft={"learning_rate": 0.01, "language_learning_rate": 0.01, "description_share": 1},
    )
    project.repro()
    return project


def test_repro_trains_an_accurate_model_and_reports_it(project):
    output = json.loads(project.run("dvc", "metrics", "show", "--json"))
    metrics = output[""]["data"]["outputs/evaluation/metrics.json"]["data"]
    assert metrics["test.concept_macro_f1"] > 0.95
    assert metrics["test.label_accuracy"] > 0.95
    plots = json.loads(project.run("dvc", "plots", "show", "--json"))["data"]
    assert plots.keys() == {
        "confusion",
        "reliability",
        "risk_coverage",
        "interventions",
        "validation_loss",
    }
    assert all(plots.values())
    assert (project.directory / "outputs/scores/results.csv").read_text().count(",scored,") > 10
    assert str(project.venv) not in (project.directory / "dvc.lock").read_text()


def test_second_repro_after_a_comment_edit_reruns_nothing(project):
    with project.append_text("langcbm/training/lora.py", "# Edited"):
        assert project.repro() == ALWAYS_CHANGED
    assert project.read_output("registered.json")["version"] == 1
    assert not project.find_stale_stages()


def test_promoted_and_pulled_model_scores_images(project, tiny_examples, tiny_images):
    project.run("langcbm", "promote", "shapes", "1")
    project.run("langcbm", "pull", "models:/shapes@champion", "../pulled")
    project.run("langcbm", "score", tiny_images, "--model", "../pulled", "--out", "../scores.csv")
    with (project.directory.parent / "scores.csv").open() as file:
        rows = {row["path"]: row for row in csv.DictReader(file)}
    assert {name: (row["label"], row["model_version"]) for name, row in rows.items()} == {
        Path(e.image).name: (e.label, "shapes/1") for e in tiny_examples if e.split == "test"
    }


def test_edits_that_sft_does_not_read_do_not_retrain(project):
    with (
        project.append_text("langcbm/deploy/batch/run.py", "EDITED = 1"),
        project.append_text("langcbm/vlm/one_pass.py", "EDITED = 1"),
        project.append_text("concepts.yaml", "# Edited"),
    ):
        stale_stages = project.find_stale_stages()
    assert stale_stages >= {"score", "describe", "prepare"}
    assert "train_sft" not in stale_stages


def test_edited_training_code_retrains(project):
    with project.append_text("langcbm/training/lora.py", "EDITED = 1"):
        assert "train_sft" in project.find_stale_stages()


def test_edited_sentence_template_retrains(project):
    schema = project.directory / "concepts.yaml"
    original = schema.read_text()
    schema.write_text(original.replace("{value}.", "quite {value}.", 1))
    try:
        assert "train_sft" in project.find_stale_stages()
    finally:
        schema.write_text(original)


def test_classifier_setting_reruns_no_vlm_stage(project):
    project.set_params(classifier={"c": 3.0})
    ran = project.repro()
    assert ran == ["fingerprint", "fit_classifier", "export", "evaluate", "register", "score"]
    assert project.read_output("registered.json")["version"] == 2


def test_card_setting_registers_no_new_version(project):
    project.set_params(card={"intended_use": "Shapes.", "subgroups": ["SEX"]})
    assert project.repro() == ["fingerprint", "plan", "evaluate", "register"]
    assert project.read_output("registered.json")["version"] == 2


def test_enabling_grpo_reuses_the_sft_adapter(project):
    project.set_params(training={"mode": "sft-then-rl"}, grpo={"reward": "match", "max_images": 16})
    ran = project.repro("choose_adapter")
    assert "train_grpo" in ran
    assert "train_sft" not in ran
    assert project.read_output("choice/choice.json")["candidates"].keys() == {"sft", "grpo"}
    project.set_params(training={"mode": "sft"}, grpo={"reward": "judge", "max_images": 1600})
    assert "train_sft" not in project.repro()


def test_confirmed_cases_make_a_version_that_is_compared_with_the_champion(project):
    annotation = {"colour": "blue", "bar": "yes", "spots": ()}
    (new := project.directory.parent / "new").mkdir()
    for seed in range(3):
        draw_image(annotation, random.Random(seed)).save(new / f"{seed}.png")
    project.run("langcbm", "score", new, "--model", "models:/shapes@champion")
    for name in ("0.png", "1.png"):
        append_correction(
            project.directory / "results.csv", name, {"bar": "yes"}, diagnosis="barred"
        )
    assert "Added: 2" in project.run("langcbm", "learn", "results.csv")
    untracked = subprocess.check_output(["git", "status", "-s"], cwd=project.directory, text=True)
    assert "data.dvc" in untracked
    assert "results" not in untracked

    project.set_params(gate={"champion_margin": 0.1})
    assert "train_sft" in project.repro("register")
    assert project.read_output("evaluation/evidence.json")["reviewed"] == 2
    cards = [card.read_text() for card in project.directory.glob("mlflow/**/card.html")]
    (card,) = [card for card in cards if "came from review: 2" in card]
    assert "Version 1 was the champion" in card
    assert "Passed the quality gate" in card


def test_patient_name_is_in_no_log_result_or_record(project):
    surname = PATIENT_NAME.split("^")[0]
    assert surname not in "".join(project.outputs)
    matching_names = {
        file.name
        for file in project.directory.rglob("*")
        if file.is_file() and ".dvc" not in file.parts and surname.encode() in file.read_bytes()
    }
    assert matching_names
    assert all(re.search(r"IM\d+$", name) for name in matching_names)  # the images themselves


@pytest.mark.skipif(
    not no_network.can_isolate_network(), reason="network namespaces cannot be made here"
)
def test_no_command_attempted_a_connection(project):
    assert project.outputs
    assert project.connecting_commands == []
    probe = ("python", "-c", "import socket; socket.socket().connect_ex(('127.0.0.1', 9))")
    project.run(*probe)
    assert project.connecting_commands == [probe]


def test_a_fresh_clone_pulls_and_registers_without_training(project, tmp_path):
    project.run("dvc", "remote", "add", "--default", "directory", tmp_path / "remote")
    project.run("dvc", "push")
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.org"]
    for command in (["add", "-A"], ["commit", "-qm", "Train"], ["clone", ".", tmp_path / "clone"]):
        subprocess.run([*git, *command], cwd=project.directory, check=True)
    # A shell sets `_` to the path of the command, which is all that tells a clone its environment.
    clone = Project(
        tmp_path / "clone", project.venv, variables={"_": str(project.venv / "bin/dvc")}
    )
    clone.run("dvc", "pull")
    assert set(clone.repro()) <= {*ALWAYS_CHANGED, "score"}
    registered, original = (
        clone.read_output("registered.json"),
        project.read_output("registered.json"),
    )
    assert registered == original | {"version": 1}


def test_damaged_image_stops_repro_before_retraining(project):
    image = min((project.directory / "data").rglob("*.png"))
    image.write_text("not an image")
    output = project.run("dvc", "repro", exit_code=255)
    assert re.search(rf"labels\.csv row \d+.*{image.name}", output)
    assert "Traceback" not in output
    assert "Running stage 'train_sft'" not in output
    assert "train_sft" in project.find_stale_stages()
