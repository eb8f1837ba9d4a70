import os

import pytest

from langcbm.files import atomic_write, atomic_write_directory, commit_path


@pytest.fixture
def synced_inodes(monkeypatch):
    """The inode of each file and directory that is passed to fsync, in order."""
    inodes = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: inodes.append(os.fstat(descriptor).st_ino))
    return inodes


def get_inodes(*paths):
    return [path.stat().st_ino for path in paths]


def test_atomic_write_keeps_old_content_until_block_ends(tmp_path):
    target = tmp_path / "new directory" / "file.txt"
    with atomic_write(target) as temporary_path:
        temporary_path.write_text("old")

    with atomic_write(target) as temporary_path:
        temporary_path.write_text("new")
        assert target.read_text() == "old"

    assert target.read_text() == "new"
    assert list(target.parent.iterdir()) == [target]


def test_atomic_write_keeps_old_content_and_removes_temporary_file_on_error(tmp_path):
    def write_partially():
        with atomic_write(target) as temporary_path:
            temporary_path.write_text("ne")
            raise KeyboardInterrupt

    (target := tmp_path / "file.txt").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_partially()

    assert target.read_text() == "old"
    assert list(tmp_path.iterdir()) == [target]


@pytest.mark.parametrize("sync_parent", [True, False])
def test_atomic_write_syncs_content_then_parent_if_requested(tmp_path, synced_inodes, sync_parent):
    with atomic_write(target := tmp_path / "file.txt", sync_parent=sync_parent) as temporary_path:
        temporary_path.write_text("new")

    assert synced_inodes == (get_inodes(target, tmp_path) if sync_parent else get_inodes(target))


def test_atomic_write_directory_syncs_every_entry_and_replaces_empty_target(
    tmp_path, synced_inodes
):
    (target := tmp_path / "model").mkdir()
    with atomic_write_directory(target) as temporary_directory:
        (temporary_directory / "base").mkdir(parents=True)
        (temporary_directory / "base" / "weights").touch(mode=0o444)
        assert not any(target.iterdir())

    assert list(tmp_path.iterdir()) == [target]
    assert synced_inodes == get_inodes(target / "base", target / "base/weights", target, tmp_path)


def test_atomic_write_directory_leaves_nothing_on_error(tmp_path):
    def write_partially():
        with atomic_write_directory(tmp_path / "model") as temporary_directory:
            temporary_directory.mkdir()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_partially()

    assert not any(tmp_path.iterdir())


def test_commit_path_replaces_target_and_keeps_modification_time(tmp_path):
    (target := tmp_path / "file.txt").write_text("old")
    (temporary_path := tmp_path / "file.partial").write_text("new")
    os.utime(temporary_path, (1000, 1000))

    commit_path(temporary_path, target)

    assert (target.read_text(), target.stat().st_mtime) == ("new", 1000)
    assert not temporary_path.exists()
