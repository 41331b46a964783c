"""A metric's query, filled in and put to Prometheus. Whatever goes wrong makes the sample inconclusive."""

import asyncio
import math
import re
import ssl
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import httpx
import msgspec

from epp.common.errors import ConfigError
from epp.config.documents import read_text
from routing.config.rollout import PLACEHOLDER, Metric, Prometheus
from routing.rollout.state_machine import Result

QUERY_TIMEOUT_S = 10.0
MAX_ANSWER_BYTES = 2**20
MAX_MESSAGE_CHARACTERS = 300  # Messages are saved with the rollout's state.

_PARTS = re.compile(
    r"""(?P<comment>\#.*)
    | (?P<regex>[=!]~\s*)? (?P<string> "(?:[^"\\]|\\.)*" | '(?:[^'\\]|\\.)*' | `[^`]*` )
    | \{\{\s*\.\w+\s*}}""",
    re.VERBOSE,
)
_trusted_authorities = cache(ssl.create_default_context)


class _Inconclusive(Exception):
    pass


class _Sample(NamedTuple):
    time: float
    number: str  # Text, since JSON has no NaN or infinity.


class _Series(msgspec.Struct):
    value: _Sample | None = None  # A native histogram has none.


class _Data(msgspec.Struct, rename="camel"):
    result_type: str
    result: msgspec.Raw


class _Answer(msgspec.Struct):
    status: str
    data: _Data | None = None
    error: str = ""
    warnings: list[str] | None = None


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
        return _inconclusive(metric, str(cause))
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError, TimeoutError) as cause:
        return _inconclusive(metric, f"no answer from {server.server_address}: {str(cause) or type(cause).__name__}")
    if not (finite := list(filter(math.isfinite, numbers))):
        return _inconclusive(metric, "the query gave no number")
    return Result.of(metric, max(finite) if metric.operator.startswith("LT") else min(finite))


def _inconclusive(metric: Metric, why: str) -> Result:
    return Result(metric.name, None, why[:MAX_MESSAGE_CHARACTERS])


async def _ask(client: httpx.AsyncClient, server: Prometheus, query: str) -> list[float]:
    headers = httpx.Headers(server.headers)
    body = b""
    if server.token_file:
        headers["authorization"] = f"Bearer {await asyncio.to_thread(_read_token, server.token_file)}"
    url = server.server_address.rstrip("/") + "/api/v1/query"
    async with client.stream("GET", url, params={"query": query}, headers=headers) as response:
        async for chunk in response.aiter_bytes():
            if len(body := body + chunk) > MAX_ANSWER_BYTES:
                raise _Inconclusive("the answer is larger than 1 MiB: aggregate the query")
    try:
        return _numbers(msgspec.json.decode(body, type=_Answer))
    except (ValueError, RecursionError):
        raise _Inconclusive(f"{url} answered {response.status_code}, with no query result") from None


def _numbers(answer: _Answer) -> list[float]:
    if answer.status != "success" or not answer.data:
        raise _Inconclusive(f"Prometheus refused the query: {answer.error}")
    # A warning means that series were left out, as when a remote store is down. Some releases list mere hints here too.
    if warnings := [warning for warning in answer.warnings or () if not warning.startswith("PromQL info")]:
        raise _Inconclusive(f"the answer may be incomplete: {warnings[0]}")
    if answer.data.result_type == "scalar":
        return [float(msgspec.json.decode(answer.data.result, type=_Sample).number)]
    if answer.data.result_type != "vector":
        raise _Inconclusive(f"the query gives a {answer.data.result_type}, not a scalar or an instant vector")
    samples = [series.value for series in msgspec.json.decode(answer.data.result, type=list[_Series])]
    if None in samples:
        raise _Inconclusive("the query gives a histogram: take a number from it, as with histogram_quantile")
    return [float(sample.number) for sample in samples if sample]


def _read_token(path: str) -> str:
    """Read for each query, since mounted tokens are rotated."""
    try:
        token = read_text(Path(path)).strip()
    except ConfigError as cause:
        raise _Inconclusive(str(cause).rstrip(".")) from None
    if not re.fullmatch(r"[!-~]+", token):
        raise _Inconclusive(f"{path} must hold one token, and nothing else")
    return token
