"""The connection to the store. Every command has a timeout, and fails only with a ValkeyError."""

import asyncio
from pathlib import Path
from typing import Any

from valkey import ReadOnlyError, ResponseError, ValkeyError
from valkey.asyncio import Valkey

from epp.config.documents import read_text
from epp.config.store import Store

TIMEOUT_S = 3.0


class Client(Valkey):
    timeout_s = TIMEOUT_S  # Of each command.

    async def execute_command(self, *command: Any, **options: Any) -> Any:
        try:
            async with asyncio.timeout(self.timeout_s):
                return await super().execute_command(*command, **options)  # type: ignore[no-untyped-call]
        except TimeoutError:
            raise ValkeyError(f"no answer in {self.timeout_s:g} s") from None
        except (OSError, RuntimeError) as cause:  # uvloop raises RuntimeError for a write just after a reset.
            raise ValkeyError(str(cause)) from None
        except ResponseError as cause:
            if str(cause).startswith(("MOVED", "CLUSTERDOWN")):
                raise ValkeyError(f"{cause}. Cluster mode is not supported: give the URL of one primary") from None
            raise


def connect(store: Store, timeout_s: float = TIMEOUT_S) -> Client:
    options: dict[str, Any] = {
        # The client's own timeout can swallow a cancellation on Python 3.11, and the picker would then never exit.
        "socket_timeout": None,
        "socket_connect_timeout": timeout_s,  # It also bounds closing.
        # After a failover the old primary keeps its connections, read-only. Reconnecting reaches the new primary.
        "retry_on_error": [ReadOnlyError],
    }
    if store.password_file:
        # A password may be any bytes, so those that are not UTF-8 are passed through.
        password = read_text(Path(store.password_file), errors="surrogateescape")
        options["password"] = password.encode(errors="surrogateescape").strip()
    if store.uses_tls:
        options["ssl_check_hostname"] = True  # The client leaves this off.
    if store.ca_file:
        # `ssl` takes only ASCII, and a bundle's comments may hold other characters.
        options["ssl_ca_data"] = read_text(Path(store.ca_file)).encode("ascii", "ignore").decode()
    client: Client = Client.from_url(store.url, **options)
    client.timeout_s = timeout_s
    return client
