"""A metric's query, filled in and put to Prometheus. Whatever goes wrong makes the sample inconclusive."""

import asyncio
import json
import math
import re
import ssl
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import httpx

from routing.rollout import Result
from routing.rollout_settings import PLACEHOLDER, Metric, Prometheus

QUERY_TIMEOUT_S = 10.0
MAX_ANSWER_BYTES = 2**20

_PARTS = re.compile(
    r"""(?P<comment>\#.*)
    | (?P<regex>[=!]~\s*)? (?P<string> "(?:[^"\\]|\\.)*" | '(?:[^'\\]|\\.)*' | `[^`]*` )
    | \{\{\s*\.\w+\s*}}""",
    re.VERBOSE,
)
_trusted_authorities = cache(ssl.create_default_context)


class _Inconclusive(Exception):
    pass


def fill(query: str, values: Mapping[str, str | None]) -> str:
    """Each value stays text: escaped for the string, and for the regular expression, that it stands in."""

    def fill_part(part: re.Match[str]) -> str:
        quote = (part["string"] or "")[:1]

        def text(placeholder: re.Match[str]) -> str:
            if (value := values[placeholder[1]]) is None:
                raise _Inconclusive(f"{placeholder[0]} has no value in this pool")
            if part["regex"]:
                value = re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", value)
            if quote in ("'", '"'):
                return value.replace("\\", "\\\\").replace(quote, "\\" + quote).replace("\n", "\\n")
            if "`" in value or not (quote or re.fullmatch(r"\w+", value)):
                raise _Inconclusive(f"{value!r} cannot stand there: put {placeholder[0]} in double quotes")
            return value

        return part[0] if part["comment"] else PLACEHOLDER.sub(text, part[0])

    return _PARTS.sub(fill_part, query)


async def query_all(server: Prometheus, metrics: Sequence[Metric], values: Mapping[str, str | None]) -> list[Result]:
    # The token goes to `serverAddress` alone: no redirect is followed, and no proxy from the environment is used.
    verify = await asyncio.to_thread(_trusted_authorities)
    async with httpx.AsyncClient(trust_env=False, verify=verify, timeout=None) as client:
        return await asyncio.gather(*(_query(client, server, metric, values) for metric in metrics))


async def _query(
    client: httpx.AsyncClient, server: Prometheus, metric: Metric, values: Mapping[str, str | None]
) -> Result:
    try:
        async with asyncio.timeout(QUERY_TIMEOUT_S):
            numbers = await _ask(client, server, fill(metric.query, values))
    except _Inconclusive as cause:
        return Result(metric.name, None, str(cause)[:300])
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError, TimeoutError) as cause:
        return Result(metric.name, None, f"no answer from {server.server_address} ({type(cause).__name__})")
    if not (finite := list(filter(math.isfinite, numbers))):
        return Result(metric.name, None, "the query gave no number")
    return Result.of(metric, max(finite) if metric.operator.startswith("LT") else min(finite))


async def _ask(client: httpx.AsyncClient, server: Prometheus, query: str) -> list[float]:
    headers, body = httpx.Headers(server.headers), b""
    if server.token_file:
        headers["authorization"] = f"Bearer {await asyncio.to_thread(_read_token, server.token_file)}"
    url = server.server_address.rstrip("/") + "/api/v1/query"
    async with client.stream("GET", url, params={"query": query}, headers=headers) as response:
        async for chunk in response.aiter_bytes():
            if len(body := body + chunk) > MAX_ANSWER_BYTES:
                raise _Inconclusive("the answer is larger than 1 MiB: aggregate the query")
    try:
        answer = json.loads(body)
        if answer["status"] != "success":
            raise _Inconclusive(f"Prometheus refused the query: {answer['error']}")
        kind, result = answer["data"]["resultType"], answer["data"]["result"]
        if kind not in ("scalar", "vector"):
            raise _Inconclusive(f"the query gives a {kind}, not a scalar or an instant vector")
        return [float(result[1])] if kind == "scalar" else [float(series["value"][1]) for series in result]
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        raise _Inconclusive(f"{url} answered {response.status_code}, with no query result") from None


def _read_token(path: str) -> str:
    """For each query, since mounted tokens are rotated."""
    try:
        token = Path(path).read_text("utf-8-sig", errors="replace").strip()
    except OSError as cause:
        raise _Inconclusive(f"{path}: {cause.strerror}") from None
    if not re.fullmatch(r"[!-~]+", token):
        raise _Inconclusive(f"{path} must hold one token, and nothing else")
    return token
