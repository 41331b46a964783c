"""Who may use the admin port: this machine, or whoever has the token, and never another site's page."""

import base64
import hmac
import ipaddress
from contextlib import suppress
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


@dataclass(frozen=True)
class Guard:
    app: ASGIApp
    token: str | None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._refusal(scope) or self.app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        authority = headers.get("host", "")
        follows_link = scope["path"] == "/" and headers.get("sec-fetch-dest") == "document"
        from_elsewhere = headers.get("sec-fetch-site") in ("cross-site", "same-site") and not follows_link
        if from_elsewhere or headers.get("origin", f"//{authority}").partition("//")[2] != authority:
            return PlainTextResponse("Another site's page cannot call the admin port.", 403)
        if self.token:
            if hmac.compare_digest(_presented(headers.get("authorization", "")), self.token.encode()):
                return None
            # Basic has a browser ask for the password. That would leave the page's own calls hanging, with no cause.
            scheme = "Bearer" if "x-requested-with" in headers else 'Basic realm="epp", charset="UTF-8"'
            challenge = {"www-authenticate": scheme}
            return PlainTextResponse("The admin token is missing or wrong. Set EPP_ADMIN_TOKEN.", 401, challenge)
        # A site can point its own name at 127.0.0.1, and its pages would then be of the same origin.
        host = authority[1:].partition("]")[0] if authority.startswith("[") else authority.partition(":")[0]
        return None if is_loopback(host) else PlainTextResponse("Call the admin port as localhost or 127.0.0.1.", 403)


def _presented(authorization: str) -> bytes:
    """A bearer token, or the password that a browser was given."""
    scheme, _, credentials = authorization.partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(credentials).partition(b":")[2]
    return credentials.encode("latin-1") if scheme.lower() == "bearer" else b""
