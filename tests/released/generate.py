"""Write an archive of everything that users store, made by a released LangCBM.

It uses that release's names. Copy it into a checkout of that release, and run it in an
environment that has the release's wheel:

    python -m tests.released.generate /srv/site v1.tar.xz

The stored files name the first argument, a directory that must not exist yet.
"""

import csv
import json
import os
import random
import shutil
import subprocess
import sys
import tarfile
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import numpy as np
from langcbm.batch.job import Job
from langcbm.batch.run import run_job
from PIL import Image
from ruamel.yaml import YAML

import langcbm
from tests import tiny
from tests.dicom_files import dicom
from tests.review.reviewed import confirm
from tests.tiny_encoder import make_encoder

DESCRIPTIONS = [
    "The ground colour is light green.",
    "",
]


def run_command(*arguments, cwd):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.defpath}"}
    subprocess.run(arguments, cwd=cwd, env=environment, check=True)


def train_project(site):
    examples = tiny.make_examples(site / "download")
    with (site / "download/labels.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["Image", "Diagnosis", "Ground colour", "Bar", "Spots", "Patient"])
        for index, example in enumerate(examples):
            colour, bar, spots = example.annotation.values()
            image = Path(example.image).relative_to(site / "download")
            spots = "|".join(spots) or "none"
            table.writerow([image, example.label, colour, bar, spots, f"P{index // 2}"])
    run_command("langcbm", "init", "project", "--table", "download/labels.csv", cwd=site)
    shutil.rmtree(site / "download")
    project, yaml = site / "project", YAML()
    tiny.make_base("smolvlm", project / "base")
    make_encoder(project / "encoder")
    params = yaml.load(project / "params.yaml")
    params["name"] = "shapes"
    params["vlm"].update(base="base", prompt=tiny.PROMPT)
    params["extractor"].update(encoder="encoder", layers=2, steps=20)
    params["image"]["size"] = tiny.SIZE
    params["targets"]["epochs"] = 12
    params["sft"].update(learning_rate=0.01, language_learning_rate=0.01, description_share=1)
    params["sft"].yaml_add_eol_comment("the site's own comment", "learning_rate")
    yaml.dump(params, project / "params.yaml")
    run_command("python", "-m", "dvc", "repro", cwd=project)
    run_command("langcbm", "promote", "shapes", "1", cwd=project)
    run_command("langcbm", "pull", "models:/shapes@champion", "../model", cwd=project)


def write_inbox(inbox):
    inbox.mkdir()
    for index, colour in enumerate([*tiny.COLOURS] * 2):
        annotation = {"colour": colour, "bar": ["no", "yes"][index % 2], "spots": ["red"][index:]}
        image = tiny.draw(annotation, random.Random(index))
        image.save(inbox / f"{index}.png")
    (inbox / "6.dcm").write_bytes(dicom(np.asarray(tiny.draw(annotation, random.Random(6)))))
    Image.new("RGB", (tiny.SIZE, tiny.SIZE), "magenta").save(inbox / "0-foreign.png")
    (inbox / "0-damaged.png").write_text("not an image")


def write_results(site):
    for suffix in ("csv", "jsonl", "parquet"):
        run_job(Job(site / "inbox", str(site / "model"), site / f"results.{suffix}"))
    results = site / "results.csv"
    confirm(results, "0.png", {"bar": "yes"}, diagnosis="barred", patient="P900")
    confirm(results, "2.png", {"spots": ("red", "yellow")}, who="reader 2", patient="P901")
    confirm(results, "3.png", unassessable=True)
    confirm(results, "0-foreign.png", {"bar": "no"}, vouched=True, patient="P902")
    run_command("langcbm", "export", "results.csv", "--out", "exported.csv", cwd=site)
    run_command("langcbm", "learn", "../results.csv", cwd=site / "project")


def write_unfinished_job(site):
    model_type = type(langcbm.load(site / "model"))
    stream = model_type.stream

    def interrupt_stream(model, images):
        yield from islice(stream(model, images), 4)
        raise KeyboardInterrupt

    try:
        with patch.object(model_type, "stream", interrupt_stream):
            run_job(Job(site / "inbox", str(site / "model"), site / "unfinished.csv"))
    except KeyboardInterrupt:
        pass


def write_expected_answers(site):
    model = langcbm.load(site / "model")
    predictions = model.predict(sorted((site / "inbox").iterdir()))
    descriptions = [predictions[-1].description, *DESCRIPTIONS]
    expected = {
        "root": str(site),
        "content_hash": langcbm.load(site / "project/outputs/model").bundle.manifest.content_hash,
        "predict": predictions,
        "descriptions": descriptions,
        "classify": model.classify(descriptions),
        "intervene": model.intervene(predictions[-1], {"bar": "no"}),
    }
    (site / "expected.json").write_text(json.dumps(expected, default=asdict, indent=1))


def write_archive(site, archive):
    def filter_member(member):
        excluded = {"__pycache__", "checkpoints", "hooks"}
        return None if excluded & set(Path(member.name).parts) else member

    with tarfile.open(archive, "w:xz") as tar:
        tar.add(site, ".", filter=filter_member)


if __name__ == "__main__":
    site, archive = map(Path, sys.argv[1:])
    site.mkdir(parents=True)
    train_project(site)
    write_inbox(site / "inbox")
    write_results(site)
    write_unfinished_job(site)
    write_expected_answers(site)
    write_archive(site, archive)
