"""What is read whole: model lists, state files, endpoints' URLs and xDS requests. Each is understood, or refused."""

import asyncio
import ipaddress
import json
import socket
import sqlite3
import tempfile
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path
from random import Random
from urllib.parse import urlsplit

import httpx
import msgspec

from epp.common.database import StateFileError
from epp.config.model import parse_endpoint
from epp.discovery.model_cards import anthropic_page, cards_in
from epp.drains.saved import SavedDrains
from epp.gateway.xds import XdsServer
from epp.state.picker_file import PickerFile, SavedLevels
from epp.state.store import Stored, StoreError
from epp.usage.ledger_file import LedgerFile
from epp.usage.report import page_of
from epp.usage.tally import COUNTS, Counts, Group
from loadtest.fuzz.inputs import Members, damaged, json_value, text, written
from routing.admission.quotas import Levels, Quotas
from routing.affinity.stored_responses import StoredResponse
from routing.config.pool import Tenant
from routing.config.schema import from_plain
from routing.model.address import canonical, join_address
from routing.model.request import Request

_CARD_KEYS = ["created", "owned_by", "root", "parent", "max_model_len", "context_length", "meta", "entry", "lifecycle"]
_NESTED = "[" * 5000 + "]" * 5000
_DAY = "2027-01-04"
_COLUMNS = {
    "responses": ["id", "pool", "address", "model", "owner"],
    "quotas": ["saved_at_unix_s", "levels"],
    "usage": [*Group._fields, "writer", *COUNTS],
}
_CELLS = ["", "many", "1,200", 1.5, -1, 2**63 - 1, float("inf"), b"\xff", '{"own":{"shop":-%s}}' % ("9" * 400), _NESTED]


def model_lists(rng: Random) -> None:
    """Whatever else a server says of a model, the model is listed."""
    names = [f"model-{number}{text(rng)}" for number in range(rng.randrange(4))]
    entries = [
        Members([("id", name), *((key, json_value(rng)) for key in rng.sample(_CARD_KEYS, 2))]) for name in names
    ]
    page = written(Members([("data", entries)]), rng).encode()
    assert [card.id for card in asyncio.run(cards_in(page)) or ()] == names, page
    for variant in page, damaged(page, rng), page.replace(b"[]", _NESTED.encode()):
        cards = asyncio.run(cards_in(variant)) or []
        query = damaged(b"limit=2&before_id=model-1&lifecycle=active", rng).decode(errors="replace")
        json.loads(msgspec.json.encode([card.for_openai() for card in cards]))
        if isinstance(answer := anthropic_page(cards, query), dict):
            json.loads(msgspec.json.encode(answer))


class _Store:
    location = "a store"

    def __init__(self, content: str) -> None:
        self._content = content

    async def load(self) -> Stored:
        return Stored(self._content, "1")

    async def save(self, content: str, replaces: str | None) -> bool:
        raise AssertionError("what was only read must not be written over")


def drains(rng: Random) -> None:
    since = rng.choice(["1.5", "1e999", _NESTED, written(json_value(rng), rng)])
    content = f'{{"version": 1, "state": {{"drains": {{"a:1": {{"since_unix_s": {since}, "clear_on": ["b"]}}}}}}}}'
    for variant in content, damaged(content.encode(), rng).decode(errors="replace"):
        with suppress(StoreError):
            asyncio.run(SavedDrains(_Store(variant)).load())


def databases(rng: Random) -> None:
    """A file with one cell edited, or a few bytes damaged, gives values of the right types or else a clear error."""
    table = rng.choice(list(_COLUMNS))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "state.sqlite3"
        if table == "usage":
            LedgerFile(path).add({Group(_DAY, "shop", "web", "m"): Counts(1, 10, 5, 3)})
        else:
            response = StoredResponse("chat", "10.0.0.1:8000", "m", "shop")
            PickerFile(path).save({"resp_1": response}, SavedLevels(1.0, Levels({"shop": -5})))
        if rng.random() < 0.7:
            with closing(sqlite3.connect(path)) as connection, connection:
                connection.execute(f"UPDATE {table} SET {rng.choice(_COLUMNS[table])} = ?", [rng.choice(_CELLS)])
        else:
            content = bytearray(path.read_bytes())
            for at in rng.sample([at for at, byte in enumerate(content) if byte], 2):
                content[at] = rng.randrange(256)
            path.write_bytes(content)
        with suppress(StateFileError):
            (_read_ledger if table == "usage" else _read_picker_state)(path)


def _read_ledger(path: Path) -> None:
    file = LedgerFile(path)
    sums = file.sums(Group("", "", "", ""), "9999", 10)
    for row in json.loads(msgspec.json.encode(page_of(sums, 10)))["rows"]:
        assert [type(value) for value in row.values()] == [str] * len(Group._fields) + [int] * len(COUNTS), row
    assert all(type(tokens) is int for tokens in Counter(file.tokens_by_tenant(_DAY)).values())
    for unshared in file.unshared("", 10):
        assert all(type(count) is int for count in msgspec.structs.astuple(unshared.counts)), unshared


def _read_picker_state(path: Path) -> None:
    file = PickerFile(path)
    file.responses(0, 10)
    if saved := file.levels():
        quotas = Quotas(lambda: 0, lambda: 0)
        quotas.configure([from_plain({"name": "shop", "nominal": 100}, Tenant)])
        quotas.restore(saved.levels, age_s=max(0, 100 - saved.saved_at_unix_s))
        quotas.refusal(Request(tenant="shop"))
        quotas.levels()


def endpoint_urls(rng: Random) -> None:
    """What is accepted means the same to the standard library, and is safe in a header that lists addresses."""
    hosts = ["gpu-1.Internal", "10.0.0.1", "10.0.1", "0x7f.1", "[::1]", "[fe80::1%eth0]", "[gpu]", "::1", "a@b", "é"]
    parts = (
        ["", "http://", "HTTPS://", "ftp://"],
        hosts,
        ["", ":8000", ":0", ":65536"],
        ["", "/", "/a/v1/", "/..", "#a"],
    )
    url = "".join(map(rng.choice, parts))
    if rng.random() < 0.5:
        url = damaged(url.encode(), rng).decode(errors="replace")
    try:
        parsed = parse_endpoint(url)
    except ValueError:
        return
    theirs = urlsplit(url.strip() if parsed.scheme else f"//{url.strip()}")
    address = join_address(parsed.host, parsed.port)
    port = theirs.port or {"http": 80, "https": 443}[theirs.scheme]
    assert (address, parsed.path) == (join_address(theirs.hostname or "", port), theirs.path.rstrip("/")), url
    assert canonical(address) == address, url
    assert address.isascii(), url
    assert address.isprintable(), url
    assert not set(address) & set(', "\\'), url
    with suppress(OSError):  # What the system's resolver would take for a number must be that number.
        assert ipaddress.ip_address(socket.inet_aton(parsed.host)).compressed == parsed.host, url


def xds_requests(rng: Random) -> None:
    """Whatever is asked first, Envoy's own first request then gets the resources at once."""
    body = b'{"version_info": "", "node": {"id": "epp"}, "resource_names": []}'
    bodies = [damaged(body, rng), written(json_value(rng), rng).encode(), b'{"node":%b}' % _NESTED.encode()]

    async def converse() -> None:
        xds = XdsServer()
        xds.publish("clusters", [{"name": "chat"}])
        async with httpx.AsyncClient(transport=httpx.ASGITransport(xds), base_url="http://xds") as client:
            kind = rng.choice(["clusters", "clusters", "listeners", ""])
            answer = await client.post(f"/v3/discovery:{kind}", content=rng.choice(bodies))
            if answer.status_code != 200:
                assert answer.status_code in (400, 404)
                answer = await client.post("/v3/discovery:clusters", content=body)
        assert answer.json() == {"version_info": "1", "resources": [{"name": "chat"}]}

    asyncio.run(asyncio.wait_for(converse(), 120))
