"""Asks the API server who holds a token, and what they may do."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, NamedTuple

from epp.common.problems import ProblemLatch
from epp.kube.api import Api, ApiError, Fields, Kind
from routing.bounded_dict import BoundedDict

REMEMBERED_TOKENS = 1000
REMEMBER_ALLOWED_S = 60.0
REMEMBER_OTHERS_S = 5.0
CONCURRENT_REVIEWS = 4
REVIEW_TIMEOUT_S = 5.0
TOKEN_CHECK_FIX = (
    "Bind the ClusterRole system:auth-delegator to the picker's service account, or pass --metrics-endpoint-auth=false."
)

log = logging.getLogger(__name__)


class _Verdict(Fields, frozen=True):
    allowed: bool = False
    authenticated: bool = False
    user: dict[str, Any] = {}


class _Review(Fields, frozen=True):
    status: _Verdict = _Verdict()


# Creating a review stores nothing.
TOKEN_REVIEWS = Kind("authentication.k8s.io/v1", "tokenreviews", _Review)
ACCESS_REVIEWS = Kind("authorization.k8s.io/v1", "subjectaccessreviews", _Review)
REVIEWS = (TOKEN_REVIEWS, ACCESS_REVIEWS)


async def is_allowed(api: Api, question: Mapping[str, object]) -> bool:
    """`question` is a SubjectAccessReview's spec."""
    review = await api.create(ACCESS_REVIEWS, None, {"spec": question})
    return review.status.allowed


class _Answer(NamedTuple):
    status: HTTPStatus
    until_s: float


class MetricsGuard:
    """As in the Go EPP, a token must belong to someone who may `get` the non-resource URL /metrics."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._answers: BoundedDict[bytes, _Answer] = BoundedDict(REMEMBERED_TOKENS)
        self._reviewing = asyncio.Semaphore(CONCURRENT_REVIEWS)
        self._problem = ProblemLatch()

    async def status_for(self, token: str) -> int:
        """200, 401 or 403; or 503 if there is no telling."""
        if not token or not token.isascii():
            return HTTPStatus.UNAUTHORIZED
        key = hashlib.sha256(token.encode()).digest()
        if (answer := self._answers.get(key)) and time.monotonic() < answer.until_s:
            return answer.status
        try:
            async with asyncio.timeout(REVIEW_TIMEOUT_S), self._reviewing:
                status = await self._review(token)
        except TimeoutError:
            return HTTPStatus.SERVICE_UNAVAILABLE
        for_s = REMEMBER_ALLOWED_S if status == HTTPStatus.OK else REMEMBER_OTHERS_S
        self._answers.remember(key, _Answer(status, time.monotonic() + for_s))
        return status

    async def _review(self, token: str) -> HTTPStatus:
        try:
            verdict = (await self._api.create(TOKEN_REVIEWS, None, {"spec": {"token": token}})).status
            if not verdict.authenticated:
                return HTTPStatus.UNAUTHORIZED
            who = {key: verdict.user.get(key) for key in ("uid", "groups", "extra")}
            what = {"nonResourceAttributes": {"path": "/metrics", "verb": "get"}}
            allowed = await is_allowed(self._api, {"user": verdict.user.get("username"), **who, **what})
        except ApiError as error:
            if self._problem.update(str(error)):
                fix = f" {TOKEN_CHECK_FIX}" if error.status == HTTPStatus.FORBIDDEN else ""
                log.error("Metrics are closed, since tokens cannot be checked: %s.%s", error, fix)
            return HTTPStatus.SERVICE_UNAVAILABLE
        self._problem.clear()
        return HTTPStatus.OK if allowed else HTTPStatus.FORBIDDEN
