"""How a command reaches a running picker."""

from dataclasses import dataclass
from typing import Any

import httpx
from cyclopts import Parameter

from epp.cli.shared_flags import ADMIN_PORT, admin_token_from_environment
from epp.common.errors import ConfigError
from epp.common.logs import printable
from epp.config.options import LOOPBACK
from routing.model.address import join_address

TIMEOUT_S = 15.0


@Parameter(name="*")
@dataclass(frozen=True)
class Admin:
    admin_host: str = LOOPBACK
    """Where the picker runs. A token, if it asks for one, is taken from EPP_ADMIN_TOKEN."""
    admin_port: int = ADMIN_PORT.default or 0
    """The picker's admin port."""

    def call(self, method: str, path: str, body: object = None) -> Any:
        token = admin_token_from_environment()
        headers = {b"authorization": f"Bearer {token}".encode()} if token else {}
        try:
            url = f"http://{join_address(self.admin_host.strip('[]'), self.admin_port)}{path}"
            response = httpx.request(method, url, json=body, headers=headers, timeout=TIMEOUT_S, trust_env=False)
            if response.is_success:
                return response.json()
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, OverflowError) as cause:
            raise ConfigError(
                f"No picker answers at {self.admin_host}:{self.admin_port} ({cause}). "
                "Start one, or give its --admin-host and --admin-port."
            ) from None
        raise ConfigError(printable(response.text[:1000]))


THIS_MACHINE = Admin()  # The default of each command's `admin`.
