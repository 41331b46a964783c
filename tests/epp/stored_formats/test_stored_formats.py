"""Each file here was written by the first release of its format, and must open with nothing lost in every later one.

Never edit one. A new version of a format gets a new file, written by the release that brings it.
"""

import json
import shutil
from pathlib import Path

import msgspec
import pytest
import yaml

from epp.config.loading import read_config
from epp.dataplane.auth.keys import Keyring
from epp.dataplane.auth.keys_file import parse_keys, parse_keys_file
from epp.drains.saved import SavedDrains
from epp.rollouts.saved_state import SavedState
from epp.state.file_store import FileStore
from epp.state.picker_file import PickerFile, SavedResponse
from epp.telemetry.capture.reader import read_capture
from epp.telemetry.capture.records import Access, Event
from epp.usage.ledger_file import LedgerFile
from epp.usage.sharing import Position, Row
from epp.usage.tally import Counts, Group
from routing.admission.quotas import Levels
from routing.config.schema import to_plain

HERE = Path(__file__).parent
BATCH_KEY = "epp-xIjCauxcnXOsi7ePvmyP_CdOW_7UA7YtV357UY0maCc"


def assert_whole(read, stored, at="the file"):
    """All that was stored was read. A later release may add keys."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert key in read, f"{at}.{key} is lost"
            assert_whole(read[key], value, f"{at}.{key}")
    elif isinstance(stored, list):
        for index, (read_item, stored_item) in enumerate(zip(read, stored, strict=True)):
            assert_whole(read_item, stored_item, f"{at}[{index}]")
    else:
        assert read == stored, at


def as_json(value):
    return json.loads(msgspec.json.encode(value))


def test_configuration_1():
    """It has every key but those of OME's that the release refuses or ignores."""
    file = HERE / "configuration_v1.yaml"
    assert_whole(to_plain(read_config(file)), yaml.safe_load(file.read_bytes()))


def test_api_keys_1():
    content = (HERE / "api_keys_v1.yaml").read_bytes()
    keys = parse_keys("keys.yaml", content)
    assert_whole(to_plain(keys), yaml.safe_load(content)["keys"])
    assert Keyring(keys).find({"x-api-key": BATCH_KEY}).name == "batch"


def test_api_keys_1_with_caches_and_a_salt_secret():
    content = (HERE / "api_keys_v1_salted.yaml").read_bytes()
    file = parse_keys_file("keys.yaml", content)
    assert_whole(to_plain(file), yaml.safe_load(content))
    assert Keyring(file.keys, file.salt_secret).salts == {
        "company": "7ebfade37e816abb0f5a145cdc1ae6610af243ccca3eda106f1e6edd0955fc52"
    }


@pytest.mark.parametrize("name", ["rollout_state_v1.json", "rollout_state_v1_promoted.json"])
async def test_rollout_state_1(tmp_path, name):
    file = shutil.copyfile(HERE / name, tmp_path / "rollout-chat.json")
    saved = SavedState(FileStore(tmp_path, "chat"))
    await saved.load()
    assert_whole(as_json(saved.state), json.loads(file.read_bytes())["state"])


async def test_drains_1(tmp_path):
    file = shutil.copyfile(HERE / "drains_v1.json", tmp_path / "drains-picker.json")
    saved = SavedDrains(FileStore(tmp_path, "picker", "drains"))
    await saved.load()
    assert_whole(as_json(saved.state), json.loads(file.read_bytes())["state"])


def test_picker_state_1(tmp_path):
    file = PickerFile(shutil.copyfile(HERE / "picker_state_v1.sqlite3", tmp_path / "picker.sqlite3"))
    assert file.responses(0, 10) == [
        SavedResponse(1, "resp_1", "chat", "10.0.0.1:8000", "llama", "shop", None),
        SavedResponse(2, "resp_2", "chat", "[::1]:8000", "modèle", None, "first"),
    ]
    assert file.levels() == (1_800_000_000.5, Levels({"shop": -4000, "*": 12}, {"guest": -300}, {"default": 250}))


def test_usage_ledger_1(tmp_path):
    file = LedgerFile(shutil.copyfile(HERE / "usage_v1.sqlite3", tmp_path / "usage.sqlite3"))
    web = Group("2027-01-04", "shop", "web", "llama")
    keyless = Group("2027-01-05", "default-flow", "", "modèle")
    file.add({web: Counts(1, 10)})
    assert file.sums(Group("", "", "", ""), "2028", 10) == {
        web: Counts(8, 5_000_000_110, 700, 95, 1, 30, 4),
        keyless: Counts(1, 0, 0, 0, 1, 25, 9),
    }
    assert file.position() == Position("reader-1", 12)
    assert file.unshared("2027-01-05", 10) == [Row(keyless, "writer-1", Counts(1, 0, 0, 0, 1, 25, 9))]


@pytest.mark.parametrize(
    ("name", "record", "count"), [("access_log_v1.jsonl", Access, 4), ("payloads_v1.jsonl", Event, 3)]
)
def test_captures_1(name, record, count):
    lines = (HERE / name).read_bytes().splitlines()
    assert len(lines) == count
    for line in lines:
        assert_whole(as_json(msgspec.json.decode(line, type=record)), json.loads(line))


def test_captures_1_replay_but_for_the_truncated_request():
    requests = read_capture(HERE / "payloads_v1.jsonl")
    assert [json.loads(request.body)["messages"][0]["content"] for request in requests] == ["héllo", "again"]
    assert [request.access.tenant for request in requests] == ["shop", "default-flow"]
