"""However a save is stopped, every loader finds the old checkpoint or the new one."""

import json
import os
import shutil
from contextlib import ExitStack, contextmanager
from itertools import count
from unittest.mock import Mock, patch

import pytest
import torch
from safetensors.torch import load_file, save_file

from pgcollection.sync.checkpoint.folder import (
    CONFIG,
    INDEX,
    SINGLE_FILE,
    Checkpoint,
    CheckpointWriter,
)

pytestmark = pytest.mark.any_release
NAMES = ("first", "second")


def config_of(version):
    return {"model_type": "llama", "version": version}


def save(folder, version, config, *, tidies=True):
    with ExitStack() as stack:
        stack.enter_context(writer := CheckpointWriter(folder))
        if not tidies:
            stack.pop_all()
        for name in NAMES:
            writer.add([(name, torch.tensor(version))])
        writer.commit(config_of(config))


def write_earlier(folder, kind):
    folder.mkdir()
    (folder / "tokenizer.json").write_text("{}")
    tensors = {name: torch.tensor(1) for name in NAMES}
    if kind.startswith("single"):
        save_file(tensors, folder / SINGLE_FILE)
    elif kind == "sharded":
        shards = {name: f"model-0000{n}-of-00002.safetensors" for n, name in enumerate(NAMES, 1)}
        for name, shard in shards.items():
            save_file({name: tensors[name]}, folder / shard)
        (folder / INDEX).write_text(json.dumps({"weight_map": shards}))
    if kind != "none":
        (folder / CONFIG).write_text(json.dumps(config_of(1), indent=2) + "\n")


def as_loaders_see(folder):
    """The config's and the tensors' versions, by transformers' choice of files and by vLLM's."""
    indexed = None
    if (folder / INDEX).is_file():
        indexed = set(json.loads((folder / INDEX).read_text())["weight_map"].values())
    transformers = [SINGLE_FILE] if (folder / SINGLE_FILE).is_file() else indexed
    if transformers is None or not (folder / CONFIG).is_file():
        return {None}
    if (folder / CONFIG).read_text().startswith("A save was interrupted"):
        return {"interrupted"}
    vllm = [p.name for p in folder.glob("*.safetensors") if indexed is None or p.name in indexed]
    views, config = set(), json.loads((folder / CONFIG).read_text())["version"]
    for files in (transformers, vllm):
        found = [item for name in files for item in load_file(folder / name).items()]
        assert {name for name, _ in found} == set(NAMES)
        views |= {(config, tensor.item()) for _, tensor in found}
    return views


def as_an_import_sees(folder):
    checkpoint = Checkpoint(folder)
    assert checkpoint.tensors.keys() == set(NAMES)
    return {(checkpoint.fields["version"], t.item()) for t in checkpoint.tensors.values()}


@pytest.fixture(autouse=True)
def without_flushing():
    with patch("os.fsync"):
        yield


@contextmanager
def stopped_after(changes):
    made = count(1)

    def stopping(function):
        def call(*arguments, **options):
            function(*arguments, **options)
            if next(made) == changes:
                raise KeyboardInterrupt

        return call

    with ExitStack() as patches:
        for name in ("replace", "link", "symlink", "unlink", "mkdir", "rmdir", "chmod"):
            patches.enter_context(patch.object(os, name, stopping(getattr(os, name))))
        yield


def assert_tidy(folder):
    files = {path.name for path in folder.iterdir()} - {CONFIG, INDEX, "tokenizer.json"}
    named = set(json.loads((folder / INDEX).read_text())["weight_map"].values())
    assert files == named
    assert not any(path.is_symlink() for path in folder.iterdir())


@pytest.mark.parametrize("is_killed", [False, True])
@pytest.mark.parametrize("config", [1, 2])
@pytest.mark.parametrize("earlier", ["none", "single", "sharded", "single, and no hard links"])
def test_a_save_is_stopped_after_each_change_to_the_folder(
    earlier, config, is_killed, tmp_path, monkeypatch
):
    if earlier.endswith("no hard links"):
        monkeypatch.setattr(os, "link", Mock(side_effect=PermissionError))
    seen = set()
    for changes in count(1):
        write_earlier(folder := tmp_path / str(changes), earlier)
        old = as_loaders_see(folder)
        try:
            with stopped_after(changes):
                save(folder, 2, config, tidies=not is_killed)
            break
        except KeyboardInterrupt:
            view = as_loaders_see(folder)
        assert view in (old, {(config, 2)})
        if view != {None}:
            assert as_an_import_sees(folder) == view
        seen |= view
        if not is_killed and view != old:
            assert_tidy(folder)
        save(folder, 3, 3)
        assert as_loaders_see(folder) == {(3, 3)}
        assert_tidy(folder)
    assert seen == old | {(config, 2)}


@pytest.mark.parametrize("config", [1, 2])
@pytest.mark.parametrize("earlier", ["single", "sharded"])
def test_without_any_links_a_killed_save_is_named_read_and_repaired(
    earlier, config, tmp_path, monkeypatch
):
    monkeypatch.setattr(os, "symlink", Mock(side_effect=PermissionError))
    whole, named = ({(1, 1)}, {(config, 2)}), 0
    for changes in count(1):
        write_earlier(folder := tmp_path / str(changes), earlier)
        try:
            with stopped_after(changes):
                save(folder, 2, config, tidies=False)
            break
        except KeyboardInterrupt:
            view = as_loaders_see(folder)
        assert as_an_import_sees(folder) in whole
        if view == {"interrupted"}:
            named += 1
            copy = shutil.copytree(folder, tmp_path / f"repaired as it says {changes}")
            (copy / SINGLE_FILE).unlink(missing_ok=True)
            shutil.copytree(copy / ".saving/current", copy, dirs_exist_ok=True)
            assert as_loaders_see(copy) == {(config, 2)}
        else:
            assert view <= {(1, 1), (config, 2)}
        save(folder, 3, 3)
        assert as_loaders_see(folder) == {(3, 3)}
        assert_tidy(folder)
    assert bool(named) == (config == 2)
    assert as_loaders_see(folder) == {(config, 2)}
    assert_tidy(folder)
