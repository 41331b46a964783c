"""What a server says of itself. Filling its cache to find the size would take more tokens than all the probes."""

import re
from contextlib import suppress
from typing import NamedTuple

import httpx
import msgspec

from epp.common.errors import ConfigError
from epp.engines.metrics import ScrapeError, read_load


class Description(NamedTuple):
    kv_cache_tokens: int | None
    origin: str  # Of that size.
    open_requests: int


class _Slot(msgspec.Struct):
    n_ctx: int


class _LlamaProps(msgspec.Struct):
    default_generation_settings: _Slot


def describe(url: str, api_key: str | None) -> Description:
    root = re.sub(r"(/v1(/chat/completions)?)?/*$", "", url, count=1)
    headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
    tokens = None
    open_requests = 0
    try:
        # The probes take no proxy from the environment either.
        with httpx.Client(base_url=root, headers=headers, timeout=30, transport=httpx.HTTPTransport()) as client:
            with suppress(ScrapeError):
                load = read_load(client.get("/metrics").content)
                tokens = load.kv_cache_tokens
                open_requests = load.running_requests + load.queued_requests
            if not tokens:
                with suppress(msgspec.DecodeError, UnicodeDecodeError):
                    slot = msgspec.json.decode(client.get("/props").content, type=_LlamaProps)
                    # llama.cpp does not say whether its slots share one cache, so only one slot's is certain.
                    origin = "one slot's, from /props. Give llama.cpp's -c as --kv-cache-tokens"
                    return Description(slot.default_generation_settings.n_ctx, origin, open_requests)
    except (httpx.HTTPError, httpx.InvalidURL) as cause:
        raise ConfigError(f"{url}: {cause or type(cause).__name__}.") from None
    return Description(tokens, "from /metrics", open_requests)
