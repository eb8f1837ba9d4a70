import subprocess
import sys

import pytest

from langcbm.errors import LangCBMError, UnavailableError
from langcbm.review.corrections import CaseKey, CorrectionEntry, CorrectionLog, FieldChange

KEY = CaseKey("a.png", "ab")

WRITER_SCRIPT = """
import sys
from pathlib import Path
from langcbm.review.corrections import CorrectionEntry, CorrectionLog

corrections = CorrectionLog(Path(sys.argv[1]))
while True:
    entry = CorrectionEntry(who="w", path="a.png", sha256="ab", model_version="1", changes=())
    corrections.append(entry)
    print(entry.id, flush=True)
"""


def make_entry(patient):
    changes = [FieldChange(field="patient", new=patient)]
    return CorrectionEntry(who="reader 1", **KEY._asdict(), model_version="1", changes=changes)


@pytest.fixture
def corrections(tmp_path):
    return CorrectionLog(tmp_path / "results.csv")


def list_patients(corrections):
    return [entry.changes[0].new for entry in corrections.get_history(KEY)]


def test_log_keeps_other_entries_when_line_is_truncated_at_any_byte(tmp_path):
    first, second = (make_entry(name).model_dump_json().encode() for name in ("1", "ü"))
    for length in range(len(second) + 1):
        results = tmp_path / f"{length}.csv"
        CorrectionLog(results).path.write_bytes(first + b"\n" + second[:length])
        open_log, second_patient = CorrectionLog(results), ["ü"] * (length == len(second))
        assert list_patients(open_log) == ["1", *second_patient]
        open_log.append(make_entry("3"))
        for reader in (open_log, CorrectionLog(results)):
            assert list_patients(reader) == ["1", *second_patient, "3"]
            assert reader.truncated_line_numbers == ([2] if 0 < length < len(second) else [])


def test_log_keeps_acknowledged_entries_when_two_writers_are_killed(tmp_path):
    command = [sys.executable, "-c", WRITER_SCRIPT, tmp_path / "results.csv"]
    writers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    try:
        acknowledged_ids = [
            writer.stdout.readline().strip() for _ in range(20) for writer in writers
        ]
    finally:
        for writer in writers:
            writer.kill()
            writer.communicate()
    corrections = CorrectionLog(tmp_path / "results.csv")
    corrections.append(make_entry("after"))
    assert set(acknowledged_ids) < {entry.id for entry in corrections.entries}
    assert corrections.get_review_state(KEY).patient == "after"


def test_refresh_rereads_replaced_or_removed_file(corrections):
    corrections.append(make_entry("1"))
    corrections.path.write_text(
        f"{make_entry('2').model_dump_json()}\n{make_entry('3').model_dump_json()}\n"
    )
    corrections.refresh()
    assert list_patients(corrections) == ["2", "3"]
    corrections.path.unlink()
    corrections.refresh()
    assert list_patients(corrections) == []


def test_refresh_rejects_entry_of_later_format_version(corrections):
    line = make_entry("1").model_dump_json().replace('"format_version":1', '"format_version":2')
    corrections.path.write_text(f"\n{line}\n")
    with pytest.raises(LangCBMError, match="line 2: format_version"):
        corrections.refresh()


def test_append_reports_full_disk_and_adds_no_entry(corrections, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(corrections, "refresh", lambda: None)
    monkeypatch.setattr(type(corrections.path), "open", raise_disk_full)
    with pytest.raises(UnavailableError, match="No space left"):
        corrections.append(make_entry("1"))
    assert corrections.entries == []
