"""The Go EPP and this picker, run side by side on one configuration, before engines whose loads are scripted."""

import json
import os
import random
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil

from loadtest.harness.ports import free_port
from tests.support import extproc
from tests.support.go_configs import plugin
from tests.support.picker_client import exchange, plain_channel
from tests.support.processes import EPP, listens, running, until

BINARY = os.environ.get("GO_EPP")
OURS = [*EPP, "--host=127.0.0.1", "--admin-port=off"]


class Engine(ThreadingHTTPServer):
    """Publishes whatever load the script says. Each picker scrapes a path of its own, so that reads can be counted."""

    def __init__(self, host, labels):
        super().__init__((host, 0), _Metrics)
        self.host = host
        self.labels = labels
        self.address = f"{host}:{self.server_port}"
        self.report()

    def report(self, waiting=0, kv_use=0, adapters="", running=0, blocks=None):
        """`blocks` is the size of its cache, in blocks of 64 tokens."""
        lora = f'max_lora="2",running_lora_adapters="{adapters}",waiting_lora_adapters=""'
        series = {
            "num_requests_waiting": f" {waiting}",
            "num_requests_running": f" {running}",
            "kv_cache_usage_perc": f" {kv_use}",
            "lora_requests_info": f"{{{lora}}} 1",
            "cache_config_info": blocks and f'{{block_size="64",num_gpu_blocks="{blocks}"}} 1',
        }
        self.page = "".join(f"# TYPE vllm:{name} gauge\nvllm:{name}{rest}\n" for name, rest in series.items() if rest)
        self.reads = Counter()


class _Metrics(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.reads[self.path] += 1
        page = self.server.page.encode()
        self.wfile.write(
            b"HTTP/1.0 200 OK\r\nContent-Type: text/plain\r\nContent-Length: %d\r\n\r\n%s" % (len(page), page)
        )


@contextmanager
def serving(server):
    with server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def engines_with(folder, *labels):
    """One for each set of labels, on a host of its own. They are listed in the file that `picker` reads."""
    with ExitStack() as stack:
        engines = [stack.enter_context(serving(Engine(f"127.0.0.{n}", each))) for n, each in enumerate(labels, 2)]
        listed = [{"name": e.host, "address": e.host, "port": str(e.server_port), "labels": e.labels} for e in engines]
        (folder / "endpoints.json").write_text(json.dumps({"endpoints": listed}))
        yield engines


def scraped(engines):
    """Waits until both pickers have the engines' last reports."""
    until(lambda: all(engine.reads[path] >= 2 for engine in engines for path in ("/go", "/ours")))


@contextmanager
def picker(name, command, config, folder, metrics_port=None, env=None):
    """With no folder, it reads the InferencePool `pool` from the API server that `env` names."""
    interfaces = [nic for nic, state in psutil.net_if_stats().items() if state.isup]
    assert interfaces == ["lo"], "The Go EPP listens on every interface: run this under `unshare -rn`"
    own = [entry for entry in config["plugins"] if entry["type"] != "metrics-data-source"]
    config = config | {"plugins": [*own, plugin("metrics-data-source", path=f"/{name}")]}
    if folder:
        config["plugins"].append(plugin("file-discovery", path=str(folder / "endpoints.json")))
        config["dataLayer"] = config.get("dataLayer", {}) | {"discovery": {"pluginRef": "file-discovery"}}
    flags = ["--pool-name=pool", "--secure-serving=false", "--tracing=false", "--emit-endpoint-scores", "--v=0"]
    flags.append("--allow-experimental-plugins")
    ports = ["--grpc-port", port := free_port(), "--grpc-health-port", free_port()]
    ports += ["--metrics-port", metrics_port or free_port(), "--metrics-endpoint-auth=false"]
    with running([*command, *flags, *ports, "--config-text", json.dumps(config)], env=env) as process:
        process.until(lambda: listens(port))
        with plain_channel(port) as channel:
            yield channel


@contextmanager
def both(config, folder, env=None):
    with picker("go", [BINARY], config, folder, env=env) as go, picker("ours", OURS, config, folder, env=env) as ours:
        yield go, ours


@contextmanager
def request(channel, prompt, on=None, answer=b"{}", headers=None, **fields):
    """Yields the pick. The request has no answer until the block ends. A prompt that is a list is a chat's parts."""
    if isinstance(prompt, list):
        path = "/v1/chat/completions"
        body = extproc.chat_body(prompt, model="sql", **fields)
    else:
        path = "/v1/completions"
        body = json.dumps({"model": "sql", "prompt": prompt, **fields}).encode()
    messages = (
        extproc.request_headers(path, {"x-request-id": os.urandom(8).hex(), **(headers or {})}),
        extproc.request_body(body, subset=on and [on.address]),
    )
    with exchange(channel, *messages) as (say, replies):
        pick = next(replies)
        yield pick
        if pick.destination:
            say(extproc.response_headers(content_type="application/json"), extproc.response_body(answer, end=True))
            assert any(reply.kind == "response_body" for reply in replies)


def text(seed, size=4096):
    return random.Random(seed).randbytes(size // 2).hex()


def pick(channel, prompt, **options):
    with request(channel, prompt, **options) as reply:
        pass
    time.sleep(0.05)  # The Go EPP indexes a prompt in the background.
    return reply


def usage(prompt_tokens):
    return json.dumps({"usage": {"prompt_tokens": prompt_tokens, "completion_tokens": 1}}).encode()
