"""A watched file under editors that are quick, slow or never done."""

import asyncio
from contextlib import asynccontextmanager
from itertools import count

import pytest

from epp.common.files import replace_file
from epp.config.loading import load_config
from epp.config.options import Options
from epp.config.watched_file import WatchedFile
from epp.dataplane.auth.keys import hash_of
from epp.picker import Picker
from tests.support import extproc
from tests.support.exchange import Call
from tests.support.observed import ANY_PORTS, eventually, started

PATIENCE_S = 10  # Far longer than the promise, for a busy machine. The editors outlast it.


def overwrite(path, content):
    path.write_bytes(content)


@asynccontextmanager
async def meanwhile(coroutine):
    async with asyncio.TaskGroup() as tasks:
        task = tasks.create_task(coroutine)
        yield
        task.cancel()


async def keep_editing(edit, pause_s):
    for number in count():
        edit(number)
        await asyncio.sleep(pause_s)


@asynccontextmanager
async def watching(path):
    """Gives the versions that were taken."""
    taken = []

    async def follow(file):
        async for version in file.changes():
            taken.append(version)

    async with meanwhile(follow(WatchedFile(path, bytes))):
        yield taken


@pytest.mark.parametrize("pause_s", [0.2, 0.002])
@pytest.mark.parametrize("save", [overwrite, replace_file])
async def test_a_file_that_is_never_left_alone_is_still_read_and_only_whole(tmp_path, save, pause_s):
    (path := tmp_path / "file").write_bytes(b"old")
    async with watching(path) as taken, meanwhile(keep_editing(lambda n: save(path, b"%d end" % n), pause_s)):
        await eventually(lambda: len(taken) >= 3, PATIENCE_S)
    assert all(version.endswith(b" end") for version in taken)


async def test_a_file_that_is_caught_empty_at_every_look_is_not_taken_for_an_empty_file(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    async with watching(path) as taken:
        for _ in range(400):
            path.write_bytes(b"")
            await asyncio.sleep(0.003)
        path.write_bytes(b"new")
        await eventually(lambda: taken)
    assert taken == [b"new"]


async def test_nothing_is_taken_from_a_slow_writer_until_it_is_done(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    async with watching(path) as taken:
        with path.open("wb", buffering=0) as file:
            for _ in range(40):
                file.write(b"line\n")
                await asyncio.sleep(0.05)
        await eventually(lambda: taken)
    assert taken == [b"line\n" * 40]


async def test_halves_are_passed_over_while_a_file_is_rewritten_in_two_steps_again_and_again(tmp_path):
    async def rewrite():
        for number in count():
            with path.open("wb", buffering=0) as file:
                file.write(b"%d" % number)
                await asyncio.sleep(0.12)
                file.write(b" end")
            await asyncio.sleep(0.1)

    (path := tmp_path / "file").write_bytes(b"old")
    async with watching(path) as taken, meanwhile(rewrite()):
        await eventually(lambda: len(taken) >= 3, PATIENCE_S)
    assert all(version.endswith(b" end") for version in taken)


def keys(*names):
    return ("version: 1\nkeys:\n" + "".join(f"- {{name: {n}, sha256: '{hash_of(n)}'}}\n" for n in names)).encode()


def is_admitted(picker, key):
    call = Call(picker.open_exchange)
    call.say(extproc.request_headers(headers={"x-api-key": key}))
    call.exchange.close()
    return [reply.status for reply in call.replies] != [401]


@asynccontextmanager
async def keyed_picker(path):
    path.write_bytes(keys("kept", "revoked"))
    config = load_config(None, text=f"{{pools: [{{name: chat, endpoints: []}}], apiKeysFile: {path}}}")
    async with started(Picker(Options(**ANY_PORTS), config)) as picker:
        assert is_admitted(picker, "revoked")
        yield picker


@pytest.mark.parametrize("grows", [False, True], ids=["replacing a key", "adding keys"])
@pytest.mark.parametrize("save", [overwrite, replace_file])
async def test_a_revoked_key_stops_working_while_the_file_is_still_being_edited(tmp_path, save, grows):
    def edit(number):
        save(path, keys("kept", *(f"new-{n}" for n in range(0 if grows else number, number + 1))))

    async with keyed_picker(path := tmp_path / "keys.yaml") as picker:
        async with meanwhile(keep_editing(edit, 0.2)):
            await eventually(lambda: not is_admitted(picker, "revoked"), PATIENCE_S)
            assert is_admitted(picker, "kept")
        path.write_bytes(keys("kept", "revoked"))
        await eventually(lambda: is_admitted(picker, "revoked"))


async def test_a_keys_file_that_is_still_being_written_grants_nothing(tmp_path):
    """The new key's `models` may be yet to come."""
    async with keyed_picker(path := tmp_path / "keys.yaml") as picker:
        with path.open("wb", buffering=0) as file:
            file.write(keys("kept", "new"))
            async with meanwhile(keep_editing(lambda _: file.write(b"# more\n"), 0.05)):
                await eventually(lambda: not is_admitted(picker, "revoked"), PATIENCE_S)
                assert (is_admitted(picker, "kept"), is_admitted(picker, "new")) == (True, False)
        await eventually(lambda: is_admitted(picker, "new"))
