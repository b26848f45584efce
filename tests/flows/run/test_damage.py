"""Damaged files are never trained on or served."""

import shutil
from pathlib import Path

import pytest
from projects import computed, digests, stage

from demoflow.artifacts import load_policy, open_dataset
from demoflow.artifacts.store.outputs import Slot
from demoflow.artifacts.store.workspace import Workspace
from demoflow.rl_core import DamagedError


def delete(file):
    file.unlink()


def truncate(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def flip(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 4
    file.write_bytes(data)


def each_damaged(folder, damage):
    """Each file in turn, put back afterwards."""
    files = [file for file in sorted(folder.rglob("*")) if file.is_file()]
    assert files
    for file in files:
        whole = file.read_bytes()
        damage(file)
        yield file
        file.write_bytes(whole)


def folder_of(project, name):
    return project.workspace.joinpath(*Path(stage(project.first, name)["path"]).parts[-4:])


@pytest.mark.parametrize("damage", [delete, truncate, flip])
def test_every_file_of_every_output_is_checked(warm, damage):
    for folder in warm.workspace.glob("stages/*/*"):
        slot = Slot(Workspace(warm.workspace), folder.parent.name, folder.name)
        for file in each_damaged(folder, damage):
            with pytest.raises(DamagedError, match=file.name):
                slot.verified()
        assert slot.verified()


@pytest.mark.parametrize("damage", [delete, truncate, flip])
@pytest.mark.parametrize(("name", "load"), [("demos", open_dataset), ("dt", load_policy)])
def test_a_users_copy_is_refused_naming_the_file(finished, tmp_path, damage, name, load):
    copy = shutil.copytree(stage(finished.first, name)["path"], tmp_path / "copy")
    for file in each_damaged(copy, damage):
        with pytest.raises(DamagedError, match=str(file)):
            load(copy)


def test_damaged_stages_are_rebuilt_with_a_warning_and_nothing_else_is(warm):
    flip(folder_of(warm, "expert") / "weights.safetensors")
    truncate(folder_of(warm, "demos") / "actions" / "c.0")
    delete(folder_of(warm, "evaluate:bc") / "score.json")
    for record in (warm.workspace / "prefect" / "results").iterdir():
        truncate(record)
    outcome = warm.call("run", "tiny.toml", "--json")
    assert computed(outcome.json) == {"expert", "demos", "evaluate:bc"}
    assert outcome.stderr.count("Warning: Rebuilding") == 3 and "actions/c.0" in outcome.stderr
    assert digests(outcome.json) == digests(warm.first)
    assert {version for _, version in warm.versions()} == {1}


def test_a_large_output_is_hashed_again_only_where_it_was_touched(warm, monkeypatch):
    from demoflow.artifacts.store import files, outputs

    folder, hashed, hash_file = folder_of(warm, "demos").parent, [], files.hash_file
    slot, later = Slot(Workspace(warm.workspace), "demos", folder.name), outputs.time.time() + 9
    monkeypatch.setattr(outputs, "ALWAYS_HASHED_BYTES", 0)
    monkeypatch.setattr(files, "hash_file", lambda path: hashed.append(path) or hash_file(path))
    slot.verified()
    flip(chunk := folder / "demos.zarr" / "actions" / "c.0")
    with pytest.raises(DamagedError, match=r"actions/c\.0"):
        slot.verified()

    flip(chunk)
    with monkeypatch.context() as patch:  # as if the files were written some time ago
        patch.setattr(outputs.time, "time", lambda: later)
        slot.verified()
    hashed.clear()
    assert slot.verified() and hashed == []
