"""The store's own files: checkpoints, hashes of folders, and a disk that is full or shared."""

import os
import resource
import signal
import sqlite3
import stat
import tempfile
import time
from pathlib import Path

import pytest
import torch

from demoflow.artifacts.store.checkpoints import Checkpoint
from demoflow.artifacts.store.content_hashes import hash_content
from demoflow.artifacts.store.files import read_json, write_atomically
from demoflow.artifacts.store.journal import Journal, earlier_seconds
from demoflow.artifacts.store.outputs import Slot
from demoflow.artifacts.store.pins import pinning
from demoflow.artifacts.store.workspace import Workspace
from demoflow.rl_core import StageError


@pytest.mark.parametrize(
    ("dtype", "version"),
    [(torch.bfloat16, 2), (torch.float8_e5m2, 2), (torch.float16, 1), (torch.bool, 1)],
)
def test_a_checkpoint_keeps_a_tensor_of_any_type(tmp_path, dtype, version):
    matrix = torch.tensor([[1.5, 0, -3], [4, 5, 0.1]]).to(dtype)
    tensors = [matrix, matrix.T, matrix[0, 0], matrix[:0]]
    Checkpoint(tmp_path).save({"tensors": tensors})
    for loaded, saved in zip(Checkpoint(tmp_path).load()["tensors"], tensors, strict=True):
        assert loaded.dtype == dtype and torch.equal(loaded.float(), saved.float())
    assert read_json(tmp_path / "checkpoint.json")["version"] == version


def test_the_time_that_went_into_a_checkpoint_adds_up_over_resumes(tmp_path, monkeypatch):
    now = [100.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    for worked in (30, 12):
        journal = Journal(tmp_path, checkpoint_seconds=1)
        now[0] += worked
        journal.save_checkpoint({})
        now[0] += 1000
    assert earlier_seconds(tmp_path) == 42


def test_a_folder_counts_by_its_files_and_not_by_what_tools_leave_in_it(tmp_path):
    (tmp_path / "a").write_text("1")
    before = hash_content(tmp_path)
    (tmp_path / ".#a").symlink_to("someone@somewhere.1234")
    (tmp_path / "dangling").symlink_to("nowhere")
    (tmp_path / "loop").symlink_to(".")
    os.mkfifo(tmp_path / "pipe")
    for name in ("a~", ".a.swp", "__pycache__/a.pyc", "workspace/stages/b"):
        write_atomically(tmp_path / name, b"")
    assert hash_content(tmp_path, tmp_path / "workspace" / "hashes") == before
    (tmp_path / "a").write_text("2")
    assert hash_content(tmp_path, tmp_path / "workspace" / "hashes") != before


def test_a_write_that_finds_no_room_says_so_and_loses_nothing(tmp_path):
    write_atomically(tmp_path / "note", b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        with pytest.raises(StageError, match="The disk is full"):
            write_atomically(tmp_path / "note", b"new")
        with (
            pytest.raises(StageError, match="The disk is full"),
            pinning(Workspace(tmp_path)) as pin,
        ):
            pin("key")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert [file.read_bytes() for file in tmp_path.glob("*note*")] == [b"old"]


@pytest.mark.parametrize("mode", [0o775, 0o755], ids=oct)
def test_what_is_made_in_a_group_writable_workspace_is_group_writable(tmp_path, mode):
    workspace, umask = Workspace(tmp_path), os.umask(0o022)
    tmp_path.chmod(mode)
    try:
        workspace.create()
        workspace.prefect_home.mkdir(mode=0o700)
        sqlite3.connect(workspace.mlflow_database).execute("create table t(a)").connection.close()
        slot = Slot(workspace, "demos", "0" * 32)
        with slot.lock():
            slot.begin()
            writable = {bool(path.stat().st_mode & stat.S_IWGRP) for path in tmp_path.rglob("*")}
    finally:
        os.umask(umask)
    assert writable == {mode == 0o775}


@pytest.fixture
def open_folder():
    """pytest's own folders are closed to other users."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def as_user(user, work):
    """What `work` says, in a process of a member of group 4000 whose umask is 022."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.setgroups([4000]), os.setgid(user), os.setuid(user), os.umask(0o022)
            os.write(writing, work().encode())
        except Exception as error:
            os.write(writing, str(error).encode())
        finally:
            os._exit(0)
    os.close(writing)
    os.waitpid(child, 0)
    with os.fdopen(reading) as said:
        return said.read()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as two users")
@pytest.mark.parametrize("shared", [True, False])
def test_a_second_user_takes_up_a_stage_or_is_told_how_to_share(open_folder, shared):
    os.chown(open_folder, 4001, 4000)
    open_folder.chmod(0o2775 if shared else 0o755)

    def work():
        (workspace := Workspace(open_folder / ".demoflow")).create()
        slot = Slot(workspace, "demos", "0" * 32)
        with pinning(workspace) as pin, slot.lock():
            pin(slot.key)
            computation = slot.begin()
            Journal(slot.partial, 0).save_checkpoint({})
        return computation

    first, second = as_user(4001, work), as_user(4002, work)
    assert len(first) == 32, first
    assert second == first if shared else "its owner runs: chmod -R g+rwX" in second
