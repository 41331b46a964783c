"""Gateways as plain processes, sharing state through a real Valkey."""

from contextlib import ExitStack
from uuid import uuid4

import httpx
import pytest

from epp.config.store import Store
from epp.replicas.client import connect
from epp.replicas.valkey_store import ValkeyStore
from epp.state.store import StoreError
from loadtest.harness.ports import free_port
from tests.support.certificates import write_pair
from tests.support.processes import in_a_loop, until
from tests.support.stack import chat_body, model_servers, pool_of, stack
from tests.support.valkey import over_tls, valkey


def document(number):
    return f"Document {number}. " * 1500


def test_replicas_act_as_one_and_outlive_each_other_and_the_store():
    port = free_port()
    with ExitStack() as started:
        store = started.enter_context(valkey(port))
        servers = started.enter_context(model_servers(4))
        slow = started.enter_context(model_servers(1, models=["slow"], speed=0.1))

        def replica():
            pools = pool_of(servers), pool_of(slow, "slow", models=["slow"])
            front = started.enter_context(stack(*pools, store={"url": f"redis://127.0.0.1:{port}", "group": "test"}))
            until(lambda: front.metric("epp_store_connected"))
            return front

        first = replica()
        homes = [first.chat(document(number)).headers["x-served-by"] for number in range(8)]
        issued = [first.client.post("/v1/responses", json={"model": "demo", "input": f"{n}"}) for n in range(6)]

        second = replica()
        assert [second.chat(document(number)).headers["x-served-by"] for number in range(8)] == homes
        for response in issued:
            body = {"model": "demo", "input": "more", "previous_response_id": response.json()["id"]}
            assert second.client.post("/v1/responses", json=body).status_code == 200

        def reservations_seen():
            return second.metric("epp_endpoint_in_flight_requests")

        long_reply = chat_body(model="slow", stream=True, max_tokens=5000)
        with first.client.stream("POST", "/v1/chat/completions", json=long_reply) as doomed:
            until(lambda: reservations_seen() == 1)
            with in_a_loop(lambda: second.chat(uuid4().hex, stream=True).status_code, threads=3) as statuses:
                first.picker.kill()
                until(lambda: second.metric("epp_store_peers") == 0)
                store.kill()
                until(lambda: second.metric("epp_store_connected") == 0)
                so_far = len(statuses)
                until(lambda: len(statuses) > so_far + 20)
                started.enter_context(valkey(port))
                until(lambda: second.metric("epp_store_connected"))
            with pytest.raises(httpx.TransportError):
                doomed.read()
        assert set(statuses) == {200}
        until(lambda: reservations_seen() == 0)
        assert "routes on its own view" in second.picker.output


async def test_rollout_state_is_swapped_only_by_who_saw_it_last_over_tls_with_a_password(tmp_path):
    port, password = free_port(), tmp_path / "password"
    password.write_text("s3cret\n")
    certificate = tmp_path / "bundle.crt"
    certificate.write_bytes("# Főtanúsítvány\n".encode("utf-8-sig") + (write_pair(tmp_path) / "tls.crt").read_bytes())
    with valkey(0, *over_tls(port, tmp_path), "--requirepass", "s3cret"):
        settings = Store(f"rediss://127.0.0.1:{port}", "test", str(password), str(certificate))
        async with connect(settings) as client:
            store = ValkeyStore(client, settings, "chat")
            assert await store.load() is None
            assert [await store.save(content, None) for content in ("one", "two")] == [True, False]
            seen = await store.load()
            assert [await store.save(content, seen.version) for content in ("three", "four")] == [True, False]
            assert (await store.load()).content == "three"
        for wrong in Store(settings.url, "test", str(password)), Store(settings.url, "test", None, str(certificate)):
            async with connect(wrong) as client:
                with pytest.raises(StoreError):
                    await ValkeyStore(client, wrong, "chat").load()
