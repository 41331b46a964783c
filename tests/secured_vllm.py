"""Checks `epp gateway` before real vLLM that has a key, mutual TLS and a base path, with the official clients.

python -m tests.secured_vllm

It fails unless each call adds to `epp usage` exactly what it adds to vLLM's counters, and vLLM's span is under ours.
"""

import json
import os
import secrets
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import anthropic
import httpx
import openai

from epp.config.upstream import Upstream
from epp.upstream.credentials import CredentialFiles
from loadtest.engine.model import Profile
from loadtest.timed_vllm.install import Installation
from loadtest.timed_vllm.servers import timed_vllm
from tests.support.certificates import write_pair
from tests.support.observed import Page
from tests.support.otlp import receiver
from tests.support.processes import EPP, until
from tests.support.stack import gateway

MODEL = "demo"
# Several cache blocks long, so that each tenant's later calls have cached tokens.
TEXT = "What did the fox say to the owl? " * 30
CHAT = {"model": MODEL, "messages": [{"role": "user", "content": TEXT}]}
COUNTERS = {
    "input_tokens": "vllm:prompt_tokens_total",
    "cached_tokens": "vllm:prompt_tokens_cached_total",
    "output_tokens": "vllm:generation_tokens_total",
}


def epp(*arguments):
    return subprocess.run([*EPP, *map(str, arguments)], check=True, capture_output=True, text=True).stdout


def calls(gpt, claude, headers):
    """Each gives the reply's text."""
    chat = CHAT | {"extra_headers": headers}
    prompt = {"model": MODEL, "prompt": TEXT, "extra_headers": headers}
    response = {"model": MODEL, "input": TEXT, "max_output_tokens": 19, "extra_headers": headers}

    def chat_stream(**options):
        chunks = list(gpt.chat.completions.create(**chat, stream=True, **options))
        assert any(chunk.usage for chunk in chunks) == bool(options), "the client did not get what it asked for"
        return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)

    def chat_helper():
        with gpt.chat.completions.stream(**chat, max_tokens=11) as stream:
            return "".join(event.delta for event in stream if event.type == "content.delta")

    def messages_helper():
        with claude.messages.stream(**chat, max_tokens=27) as stream:
            return stream.get_final_text()

    return {
        "openai chat": lambda: gpt.chat.completions.create(**chat, max_tokens=5).choices[0].message.content,
        "openai chat, stream": chat_stream,
        "openai chat, stream with usage": lambda: chat_stream(stream_options={"include_usage": True}),
        "openai chat, stream helper": chat_helper,
        "openai completions": lambda: gpt.completions.create(**prompt, max_tokens=7).choices[0].text,
        "openai completions, stream": lambda: "".join(
            chunk.choices[0].text for chunk in gpt.completions.create(**prompt, max_tokens=33, stream=True)
        ),
        "openai responses": lambda: gpt.responses.create(**response).output_text,
        "openai responses, stream": lambda: "".join(
            event.delta for event in gpt.responses.create(**response, stream=True) if event.type.endswith("text.delta")
        ),
        "anthropic messages": lambda: claude.messages.create(**chat, max_tokens=9).content[0].text,
        "anthropic messages, stream": messages_helper,
    }


@contextmanager
def deployment(folder, collector):
    """Gives the gateway, and a client that asks vLLM directly, with the certificate and no key."""
    engine, picker = write_pair(folder / "engine"), write_pair(folder / "picker")
    key = secrets.token_hex(16)
    (folder / "engine.key").write_text(f"{key}\n")
    files = {"caFile": engine / "tls.crt", "certFile": picker / "tls.crt", "keyFile": picker / "tls.key"}
    upstream = {name: str(path) for name, path in files.items()}
    settings = Upstream(ca_file=upstream["caFile"], cert_file=upstream["certFile"], key_file=upstream["keyFile"])
    tls = CredentialFiles(settings).current.tls_context()
    flags = [
        f"--api-key={key}",
        f"--ssl-certfile={engine / 'tls.crt'}",
        f"--ssl-keyfile={engine / 'tls.key'}",
        f"--ssl-ca-certs={picker / 'tls.crt'}",
        "--ssl-cert-reqs=2",
        "--root-path=/llm",
        f"--otlp-traces-endpoint=grpc://127.0.0.1:{collector.ports['grpc']}",
    ]
    os.environ.update(OTEL_EXPORTER_OTLP_TRACES_INSECURE="true", OTEL_BSP_SCHEDULE_DELAY="20", no_proxy="127.0.0.1")
    with timed_vllm(Installation.in_user_cache(), [0], Profile(), MODEL, flags, tls) as fleet:
        url = f"https://{fleet.addresses[0].replace('127.0.0.1', 'localhost')}/llm"
        upstream["apiKeyFile"] = str(folder / "engine.key")
        pool = {"name": "chat", "endpoints": [f"{url}/v1"], "upstream": upstream}
        options = {"flags": ["--state-dir", folder / "state"], "env": collector.environment()}
        with (
            gateway(pool, apiKeysFile=str(folder / "keys.yaml"), **options) as front,
            httpx.Client(base_url=url, verify=tls, trust_env=False) as direct,
        ):
            yield front, direct
            assert key not in front.picker.output


def totals(front, direct):
    ours = json.loads(epp("usage", "--json", "--since", "yesterday", "--admin-port", front.admin_port))["total"]
    page = Page(direct.get("/metrics", follow_redirects=True).text)
    return Counter(ours), Counter({count: int(page(metric)) for count, metric in COUNTERS.items()})


def check(front, direct, collector, keys):
    """Gives the names of the calls that failed."""
    assert direct.get("/v1/models").status_code == 401
    headers = {}
    gpt = openai.OpenAI(base_url=f"{front.url}/v1", api_key=keys[0], max_retries=0)
    claude = anthropic.Anthropic(base_url=front.url, api_key=keys[1], max_retries=0)
    assert [model.id for model in gpt.models.list()] == [model.id for model in claude.models.list()] == [MODEL]
    assert claude.messages.count_tokens(**CHAT).input_tokens > 0  # It runs no model, so it must add no tokens.
    failed = []
    earlier = Counter(), Counter()
    print(f"{'Input, cached and output tokens':34}{'epp usage':18}{'vLLM':18}vLLM's span")
    for name, call in calls(gpt, claude, headers).items():
        trace_id, client_span = secrets.token_hex(16), secrets.token_hex(8)
        headers["traceparent"] = f"00-{trace_id}-{client_span}-01"
        assert call(), f"{name} gave no text"
        span = collector.span(trace_id)
        is_nested = span.parent_id == client_span and collector.span(trace_id, "llm_request").parent_id == span.id
        latest = totals(front, direct)
        ours, theirs = ([now[n] - then[n] for n in COUNTERS] for now, then in zip(latest, earlier, strict=True))
        earlier = latest
        print(f"{name:34}{ours!s:18}{theirs!s:18}{'under ours' if is_nested else 'ELSEWHERE'}", flush=True)
        if ours != theirs or not is_nested or latest[0]["estimated_requests"]:
            failed.append(name)
    until(lambda: front.admin("status")["pools"][0]["endpoints"][0]["health"] == "healthy")
    print(f"\n{epp('usage', '--admin-port', front.admin_port)}")
    return failed


def main():
    warnings.simplefilter("ignore", DeprecationWarning)  # The client frowns on plain completions.
    with tempfile.TemporaryDirectory() as temporary, receiver() as collector:
        folder = Path(temporary)
        keys = [epp("keys", "create", name, "--file", folder / "keys.yaml").strip() for name in ("shop", "support")]
        with deployment(folder, collector) as (front, direct):
            failed = check(front, direct, collector, keys)
    if failed:
        sys.exit(f"Failed: {'; '.join(failed)}")
    print("Passed.")


if __name__ == "__main__":
    main()
