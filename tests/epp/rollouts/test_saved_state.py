import asyncio
import os
from pathlib import Path

import pytest

from epp.rollouts.saved_state import SavedState
from epp.state.file_store import FileStore, default_state_dir
from epp.state.store import StoreError

VERSION_1 = (Path(__file__).parents[1] / "stored_formats/rollout_state_v1.json").read_bytes()


async def load(folder, content):
    (folder / "rollout-chat.json").write_bytes(content)
    saved = SavedState(FileStore(folder, "chat"))
    await saved.load()
    return saved.state


async def test_a_byte_order_mark_changes_nothing(tmp_path):
    assert await load(tmp_path, b"\xef\xbb\xbf" + VERSION_1) == await load(tmp_path, VERSION_1)


@pytest.mark.parametrize("content", [b"", b"{}", b'{"version": 1}', b"\xff\x00", VERSION_1[:200]])
async def test_a_damaged_file_is_an_error_and_not_a_fresh_start(tmp_path, content):
    with pytest.raises(StoreError, match=r"rollout-chat\.json: it is damaged"):
        await load(tmp_path, content)


async def test_a_newer_file_is_refused(tmp_path):
    with pytest.raises(StoreError, match="newer release wrote it, in format 2"):
        await load(tmp_path, b'{"version": 2, "state": [1]}')


async def test_of_several_writers_exactly_one_wins(tmp_path):
    stores, version = [FileStore(tmp_path / "new", "chat") for _ in range(8)], None
    for turn in range(5):
        won = await asyncio.gather(*(store.save(f"{turn} {n}", version) for n, store in enumerate(stores)))
        stored = await stores[0].load()
        assert sum(won) == 1
        assert stored.content == f"{turn} {won.index(True)}"
        version = stored.version


async def test_a_save_that_fails_leaves_the_earlier_state(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    store = FileStore(tmp_path, "chat")
    await store.save("first", None)
    first = await store.load()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(StoreError, match="No space"):
        await store.save("second", first.version)
    assert await store.load() == first


def test_the_default_folder_follows_the_configuration_file_and_not_the_port(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    folder = default_state_dir(Path("a.yaml"), 1)
    assert folder.is_relative_to(tmp_path)
    assert folder == default_state_dir(tmp_path / "a.yaml", 2)
    others = [default_state_dir(Path("b/a.yaml"), 1), default_state_dir(None, 1), default_state_dir(None, 2)]
    assert len({folder, *others}) == 4
