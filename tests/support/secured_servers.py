"""Simulated model servers with TLS, a key and a base path, which keep what each caller showed them."""

import ssl
from contextlib import contextmanager
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.responses import JSONResponse

from tests.support.stack import BackgroundServer


@dataclass(frozen=True)
class Seen:
    path: str
    headers: dict[str, str]
    http_version: str


class SecuredServer(BackgroundServer):
    def __init__(self, models, key=None, pair=None, clients=None, api="/v1", has_metrics=True):
        """`pair` and `clients` are folders from `write_pair`: its own certificate, and the one that callers need."""
        self.key = key
        self.api = api
        self.has_metrics = has_metrics
        self.seen = []
        self.server_names = set()
        tls = None
        if pair:
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls.load_cert_chain(pair / "tls.crt", pair / "tls.key")
            tls.set_alpn_protocols(["h2", "http/1.1"])
            tls.sni_callback = lambda _socket, name, _context: self.server_names.add(name)
        if clients:
            tls.load_verify_locations(clients / "tls.crt")
            tls.verify_mode = ssl.CERT_REQUIRED
        self.scheme = "https" if pair else "http"
        super().__init__(models, tls=tls, middleware=[Middleware(self._guard)])

    def url(self, host="127.0.0.1"):
        return f"{self.scheme}://{host}:{self.port}{self.api}"

    def last(self, ending):
        return next((seen for seen in reversed(self.seen) if seen.path.endswith(ending)), None)

    def _guard(self, app):
        async def guarded(scope, receive, send):
            headers = dict(Headers(scope=scope))
            query = scope["query_string"].decode()
            self.seen.append(Seen(scope["path"] + (query and f"?{query}"), headers, scope["http_version"]))
            answer = app
            if scope["path"] == f"{self.api.removesuffix('/v1')}/metrics" and self.has_metrics:
                scope["path"] = "/metrics"
            elif not scope["path"].startswith(f"{self.api}/"):
                answer = JSONResponse({"detail": "Not Found"}, 404)
            elif self.key and headers.get("authorization") != f"Bearer {self.key}":
                answer = JSONResponse({"error": f"Wrong key: {headers.get('authorization')}"}, 401)
            else:
                scope["path"] = "/v1" + scope["path"].removeprefix(self.api)
            while answer is not app and (await receive()).get("more_body"):
                pass
            await answer(scope, receive, send)

        return guarded


@contextmanager
def started(servers):
    try:
        for server in servers.values():
            server.start()
        yield servers
    finally:
        for server in servers.values():
            server.kill()
