import time

import pytest

from langcbm.research.studies.cache import CHECKPOINT_DIRECTORY_NAME, StudyCache


def test_interrupted_build_keeps_only_checkpoints_and_cpu_time(tmp_path):
    def build_interrupted(output_directory):
        (output_directory / "half").write_text("written")
        (output_directory / CHECKPOINT_DIRECTORY_NAME / "step").write_text("3")
        start = time.process_time()
        while time.process_time() < start + 0.05:
            pass
        raise KeyboardInterrupt

    def build_resumed(output_directory):
        assert not (output_directory / "half").exists()
        (output_directory / "whole").write_text(
            (output_directory / CHECKPOINT_DIRECTORY_NAME / "step").read_text()
        )

    cache = StudyCache(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        cache.get_or_build("key", build_interrupted)
    assert cache.list_entries() == []
    entry = cache.get_or_build("key", build_resumed)
    assert (entry.directory / "whole").read_text() == "3"
    assert entry.cpu_seconds >= 0.05
    assert not (entry.directory / CHECKPOINT_DIRECTORY_NAME).exists()
    assert cache.get_or_build("key", build_interrupted) == entry
