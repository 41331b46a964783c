"""The connection to the store. Every command ends within TIMEOUT_S, and fails only with a ValkeyError."""

import asyncio
import codecs
from pathlib import Path
from typing import Any

from valkey import ReadOnlyError, ResponseError, ValkeyError
from valkey.asyncio import Valkey

from epp.config.documents import read_file
from epp.config.store import Store

TIMEOUT_S = 3.0


class Client(Valkey):
    async def execute_command(self, *command: Any, **options: Any) -> Any:
        try:
            async with asyncio.timeout(TIMEOUT_S):
                return await super().execute_command(*command, **options)  # type: ignore[no-untyped-call]
        except TimeoutError:
            raise ValkeyError(f"no answer in {TIMEOUT_S:g} s") from None
        except (OSError, RuntimeError) as cause:  # The second is how uvloop refuses a write just after a reset.
            raise ValkeyError(str(cause)) from None
        except ResponseError as cause:
            if str(cause).startswith(("MOVED", "CLUSTERDOWN")):
                raise ValkeyError(f"{cause}. Cluster mode is not supported: give the URL of one primary") from None
            raise


def connect(store: Store) -> Client:
    options: dict[str, Any] = {
        # The client's own timeout can swallow a cancellation on Python 3.11, and the picker would then never exit.
        "socket_timeout": None,
        "socket_connect_timeout": TIMEOUT_S,  # It also bounds closing.
        # A primary that is demoted keeps its connections. Only a new one finds where the address now leads.
        "retry_on_error": [ReadOnlyError],
    }
    if store.password_file:
        options["password"] = read_file(Path(store.password_file)).removeprefix(codecs.BOM_UTF8).strip()
    if store.uses_tls:
        options["ssl_check_hostname"] = True  # The client leaves this off.
    if store.ca_file:
        options["ssl_ca_data"] = read_file(Path(store.ca_file)).decode("ascii", "ignore")  # Comments may not be ASCII.
    client: Client = Client.from_url(store.url, **options)
    return client
