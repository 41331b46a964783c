"""The metrics port's one page."""

from collections.abc import Awaitable, Callable
from http import HTTPStatus

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route

from epp.telemetry.metrics.page import Metrics

# Takes a bearer token, and gives the status to answer with.
TokenCheck = Callable[[str], Awaitable[int]]


def metrics_app(metrics: Metrics, check_token: TokenCheck | None) -> Starlette:
    async def page(request: Request) -> Response:
        if check_token:
            scheme, _, token = request.headers.get("authorization", "").partition(" ")
            status = HTTPStatus(await check_token(token) if scheme.lower() == "bearer" and token else 401)
            if status != HTTPStatus.OK:
                return PlainTextResponse(status.phrase, status, {"www-authenticate": "Bearer"})
        return StreamingResponse(metrics.page(), media_type="text/plain; version=0.0.4")

    return Starlette(routes=[Route("/metrics", page)])
