"""The server that load is sent to, and the key for it."""

import os
from urllib.parse import urlsplit

from epp.common.errors import ConfigError
from loadtest.load.plan import API_KEY_VARIABLE


def check_target(url: str) -> None:
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https", "grpc") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or parts.username or parts.query:
        raise ConfigError(
            "write the URL like http://127.0.0.1:8080, https://llm.example.com/v1 or grpc://127.0.0.1:9002. "
            f"A key goes in ${API_KEY_VARIABLE}."
        )
    key = os.environ.get(API_KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise ConfigError(f"${API_KEY_VARIABLE} must be one line of ASCII.")
