"""The Valkey or Redis server through which replicas share state."""

import re
from typing import Annotated
from urllib.parse import urlsplit

from msgspec import Meta

from routing.config.schema import Name, Settings, matching


class Store(Settings, frozen=True):
    url: Annotated[str, matching("(redis|valkey)s?://.*", "a URL that starts with redis:// or rediss://")]
    group: Name  # It has no default, or two deployments on one store would share quotas and rollouts unasked.
    password_file: Name | None = None
    ca_file: Name | None = None
    usage_days: Annotated[int, Meta(ge=31, le=36_500)] = 100  # Kept in the store. A budget needs a month.

    def __post_init__(self) -> None:
        parts = urlsplit(self.url)
        if parts.password is not None or parts.query:
            raise ValueError("`url` is shown in logs, so it takes no password or options. Use `passwordFile`")
        if not parts.hostname or parts.port == 0:
            raise ValueError("`url` needs a host, as in redis://valkey:6379")
        if not re.fullmatch("/?[0-9]*", parts.path):  # The client would take any other path for database 0.
            raise ValueError("only a database number may follow the host in `url`, as in redis://valkey:6379/2")
        if self.ca_file and not self.uses_tls:
            raise ValueError("`caFile` needs TLS: start `url` with rediss://")

    @property
    def uses_tls(self) -> bool:
        return self.url.startswith(("rediss:", "valkeys:"))
