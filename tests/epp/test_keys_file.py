"""The keys file, the command that edits it, and a picker that follows it."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from epp.cli.keys import create, list_keys, revoke
from epp.common.errors import ConfigError
from epp.config.loading import parse_config
from epp.dataplane.auth.keys import Authenticator, hash_of
from epp.dataplane.auth.keys_file import KeyFollower, parse_keys
from routing.model.request import Request


@pytest.fixture
def file(tmp_path):
    return tmp_path / "keys.yaml"


@pytest.fixture
def secret(file, capsys):
    create("web", file=file)
    return capsys.readouterr().out.strip()


def names_in(file):
    return [key.name for key in parse_keys("keys", file.read_bytes())]


def test_the_file_is_versioned_private_and_holds_no_key(file, secret):
    assert file.read_text().startswith("version: 1\n")
    assert secret[4:] not in file.read_text()
    assert file.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("name", ["null", "007", "a: b", "~", "- é"])
def test_a_name_that_yaml_could_misread_stays_as_it_is(file, name):
    create(name, file=file)
    assert names_in(file) == [name]


def test_keys_are_listed_and_revoked(file, secret, capsys):
    create("batch", file=file, tenant="ops", priority=-1, model=("a", "b"))
    revoke("web", file=file)
    capsys.readouterr()
    list_keys(file=file)
    assert capsys.readouterr().out == "NAME   TENANT  PRIORITY  MODELS\nbatch  ops     -1        a, b\n"


def test_a_mistake_leaves_the_file_alone(file, secret):
    before = file.read_bytes()
    for mistake, complaint in (
        (lambda: create("web", file=file), "already has"),
        (lambda: create("new", model=("",), file=file), "not empty"),
        (lambda: revoke("wbe", file=file), "has no key named"),
        (lambda: create("new", file=file.parent / "absent" / "keys.yaml"), "cannot write"),
    ):
        with pytest.raises(ConfigError, match=complaint):
            mistake()
    assert file.read_bytes() == before


def test_commands_at_the_same_time_lose_no_key(file):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda name: create(name, file=file), "abcdefgh"))
    assert sorted(names_in(file)) == list("abcdefgh")


def test_the_hash_of_an_empty_key_is_refused():
    with pytest.raises(ConfigError, match="would admit anyone"):
        parse_keys("keys", f"version: 1\nkeys: [{{name: unset, sha256: {hash_of('')}}}]".encode())


def test_a_key_whose_last_model_was_removed_does_not_gain_them_all():
    content = f"version: 1\nkeys:\n- name: web\n  sha256: {hash_of('a')}\n  models:\n  # - llama\n"
    with pytest.raises(ConfigError, match=r"keys:5: keys\[0\].models: this is empty"):
        parse_keys("keys", content.encode())


def test_a_blank_name_for_the_file_does_not_turn_keys_off(tmp_path):
    with pytest.raises(ConfigError, match="apiKeysFile: this is empty"):
        parse_config(b"pools: [{name: a, endpoints: []}]\napiKeysFile:\n", "epp.yaml", tmp_path)


def test_a_later_version_is_refused():
    with pytest.raises(ConfigError, match="version"):
        parse_keys("keys", b"version: 2\nkeys: []")


def test_a_picker_does_not_start_without_its_keys(file):
    with pytest.raises(ConfigError, match="No such file"):
        KeyFollower(Authenticator(), str(file))


class Followed:
    def __init__(self, file, secret, required):
        self._secret = secret
        self._authenticator = Authenticator()
        self.follower = KeyFollower(self._authenticator, str(file), required)

    def name_file(self, path):
        self.follower.follow(path and str(path))

    async def comes_to_admit(self, whom):
        async with asyncio.timeout(20):
            while self._admitted() != whom:
                await asyncio.sleep(0.01)

    def _admitted(self):
        if not self._authenticator.wants_key:
            return "anyone"
        _, key = self._authenticator.identify(Request(headers={"x-api-key": self._secret}))
        return "the key" if key else "nobody"


@pytest.fixture
async def followed(file, secret, request):
    followed = Followed(file, secret, required=getattr(request, "param", False))
    task = asyncio.create_task(followed.follower.run())
    await followed.comes_to_admit("the key")
    yield followed
    task.cancel()


@pytest.mark.parametrize("content", [None, b"", b"keys: [", b"version: 1\nkeys: [{name: web}]"])
async def test_a_bad_or_missing_file_admits_nobody_until_it_is_mended(followed, file, content):
    good = file.read_bytes()
    file.unlink()
    if content is not None:
        file.write_bytes(content)
    await followed.comes_to_admit("nobody")
    file.write_bytes(good)
    await followed.comes_to_admit("the key")


async def test_the_configuration_can_turn_keys_off_and_on_and_name_another_file(followed, file):
    followed.name_file(None)
    await followed.comes_to_admit("anyone")
    followed.name_file(file.with_name("other"))
    await followed.comes_to_admit("nobody")
    file.rename(file.with_name("other"))
    await followed.comes_to_admit("the key")


@pytest.mark.parametrize("followed", [True], indirect=True, ids=["required"])
async def test_a_reload_cannot_open_a_gateway_that_needs_keys(followed):
    followed.name_file(None)
    await followed.comes_to_admit("nobody")


@pytest.mark.parametrize(("before", "after", "warns"), [(0o640, 0o640, False), (0o644, 0o600, True)])
def test_an_edit_never_hides_the_file_from_a_picker_unannounced(file, secret, capsys, before, after, warns):
    file.chmod(before)
    revoke("web", file=file)
    assert (file.stat().st_mode & 0o777, "another user" in capsys.readouterr().err) == (after, warns)
