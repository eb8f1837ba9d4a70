"""A small project split by patient, and a reviewed results file beside it."""

import csv
import random
import runpy
import shutil
from contextlib import chdir
from datetime import UTC, datetime, timedelta
from itertools import count

from langcbm.data.examples import read_examples
from langcbm.files import PACKAGE_DATA_DIRECTORY
from langcbm.hashing import hash_file
from langcbm.pipeline import paths
from langcbm.pipeline.learn import import_reviewed_cases
from langcbm.review.corrections import CorrectionEntry, CorrectionLog, FieldChange
from langcbm.review.table import REQUIRED_RESULT_COLUMNS
from tests.tiny import draw_image

HEADER = "image,label,split,MRN,colour,bar,spots\n"
SPLITS = ["train"] * 12 + ["validation"] * 4 + ["test"] * 4
_SECONDS = count()


def make_image(seed, colour="blue", bar="no"):
    return draw_image({"colour": colour, "bar": bar, "spots": ()}, random.Random(seed))


def write_table(directory):
    """Row n is `n.png`, of patient `00n`. No row has the value `light green`."""
    lines = [HEADER]
    for n, split in enumerate(SPLITS):
        colour, bar = ["blue", "light blue"][n // 2 % 2], ["no", "yes"][n % 2]
        make_image(n, colour, bar).save(directory / f"{n}.png")
        lines.append(f"{n}.png,{['sky', 'barred'][n % 2]},{split},{n:03},{colour},{bar},none\n")
    (directory / "labels.csv").write_text("".join(lines))
    return directory / "labels.csv"


def run_prepare(project):
    with chdir(project):
        runpy.run_path(
            str(PACKAGE_DATA_DIRECTORY / "pipelines" / "prepare.py"), run_name="__main__"
        )
    return read_examples(project / paths.EXAMPLES, include_unlabelled=True)


class ReviewFixture:
    """A results file in which the model labelled every image `leaf`, with a bar."""

    def __init__(self, directory, project):
        directory.mkdir()
        self.directory, self.project, self.results = directory, project, directory / "results.csv"
        self.rows = {}

    def add(self, name, image, is_ood=False, mrn=""):
        """`image` is a PIL image, a file's content or a path."""
        file = self.directory / name
        if isinstance(image, bytes):
            file.write_bytes(image)
        else:
            image.save(file) if hasattr(image, "save") else shutil.copyfile(image, file)
        values = {"path": name, "status": "scored", "label": "leaf", "concept.bar": "yes"}
        self.rows[name] = (
            dict.fromkeys(REQUIRED_RESULT_COLUMNS, "") | values | {"sha256": hash_file(file)}
        )
        self.rows[name] |= {"foreign": "yes" if is_ood else "", "mrn": mrn}
        with self.results.open("w", newline="") as results:
            table = csv.DictWriter(results, self.rows[name])
            table.writeheader()
            table.writerows(self.rows.values())

    def correct(self, name, **fields):
        groups = ("colour", "bar", "spots")
        changes = [
            FieldChange(field=f"concept.{field}" if field in groups else field, new=value)
            for field, value in fields.items()
        ]
        return self._append(name, changes=changes)

    def undo(self, entry):
        self._append(entry.path, action="undo", undoes=entry.id, changes=[])

    def learn(self, **options):
        return import_reviewed_cases(self.results, self.project, images=self.directory, **options)

    def _append(self, name, **entry_fields):
        when = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=next(_SECONDS))
        sha256 = self.rows[name]["sha256"]
        entry = CorrectionEntry(
            who="reader", when=when, path=name, sha256=sha256, model_version="1", **entry_fields
        )
        CorrectionLog(self.results).append(entry)
        return entry
