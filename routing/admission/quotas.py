"""Tenant quotas in tokens a minute.

Each tenant has a bucket that holds a minute's worth. What overflows an idle tenant's bucket runs into its cohort's,
for others to borrow, so lent quota is back the moment its owner needs it. A request is admitted while any balance
is positive and may leave a debt: a large prompt is never locked out, and the long-run rate still holds.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf

from msgspec import Struct

from routing.admission.estimate import Estimate
from routing.config.pool import Tenant
from routing.kv_cache.calibration import Calibration
from routing.model.outcome import Outcome, Reason, Refusal
from routing.model.request import Request

ANY_TENANT = "*"  # One quota that all unlisted tenants share.


@dataclass(slots=True)
class _Bucket:
    per_minute: float = inf
    tokens: float = inf  # Full, at whatever size it is given.

    def resize(self, per_minute: float) -> None:
        self.per_minute = per_minute
        self.tokens = min(self.tokens, per_minute)

    def fill(self, tokens: float) -> float:
        """Returns what overflowed."""
        overflow = max(0.0, self.tokens + tokens - self.per_minute)
        self.tokens += tokens - overflow
        return overflow


@dataclass(slots=True)
class _Cohort:
    spare: _Bucket = field(default_factory=lambda: _Bucket(0, 0))
    accounts: list["_Account"] = field(default_factory=list)


@dataclass(slots=True)
class _Account:
    own: _Bucket
    borrowable: _Bucket
    lending_per_minute: float
    cohort: _Cohort
    filled_at_s: float
    calibration: Calibration  # Its own, so that no other tenant's text changes what it is charged.

    def refill(self, now_s: float) -> None:
        minutes = (now_s - self.filled_at_s) / 60
        self.filled_at_s = now_s
        idle = self.own.fill(self.own.per_minute * minutes)
        self.cohort.spare.fill(min(idle, self.lending_per_minute * minutes))
        self.borrowable.fill(self.borrowable.per_minute * minutes)

    def buckets(self, now_s: float) -> tuple[_Bucket, ...]:
        """What the next request would be paid from; nothing if the tenant has run out."""
        self.refill(now_s)
        if self.own.tokens > 0:
            return (self.own,)
        if self.borrowable.tokens > 0:
            for lender in self.cohort.accounts:
                lender.refill(now_s)
            if self.cohort.spare.tokens > 0:
                return self.borrowable, self.cohort.spare
        return ()

    def refusal(self) -> Refusal:
        wait_s = -self.own.tokens / self.own.per_minute * 60 if self.own.per_minute else 60
        return Refusal(Reason.QUOTA_EXCEEDED, "The tenant has used its quota of tokens a minute.", max(1, wait_s))


class Charge:
    """What a request was estimated to cost, until it is known."""

    def __init__(self, buckets: Sequence[_Bucket], estimate: Estimate) -> None:
        self._buckets = buckets
        self._estimate = estimate
        for bucket in buckets:
            bucket.tokens -= estimate.tokens

    def settle(self, outcome: Outcome, had_first_token: bool) -> None:
        if outcome.turned_down and not had_first_token:
            self.refund()
        else:
            self._correct_to(self._estimate.settled(outcome))

    def refund(self) -> None:
        self._correct_to(0)

    def _correct_to(self, tokens: float) -> None:
        for bucket in self._buckets:
            bucket.fill(self._estimate.tokens - tokens)


class Levels(Struct, frozen=True):
    """The tokens in each bucket that is not full. It is part of a stored format."""

    own: dict[str, int] = {}  # By tenant.
    borrowable: dict[str, int] = {}  # By tenant.
    spare: dict[str, int] = {}  # By cohort.


class Quotas:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._tenants: Sequence[Tenant] = ()
        self._accounts: dict[str, _Account] = {}
        self._cohorts: dict[str, _Cohort] = {}

    def configure(self, tenants: Sequence[Tenant]) -> None:
        """Buckets outlive a reload, so it forgives no debt, and requests under way are still settled."""
        if tenants == self._tenants:
            return
        self._refill()
        now_s = self._clock()
        earlier = self._accounts
        self._accounts = {}
        self._tenants = tenants
        self._cohorts = {tenant.cohort: self._cohorts.get(tenant.cohort) or _Cohort() for tenant in tenants}
        for tenant in tenants:
            kept = earlier.get(tenant.name)
            own = kept.own if kept else _Bucket()
            borrowable = kept.borrowable if kept else _Bucket()
            own.resize(tenant.nominal)
            borrowable.resize(tenant.borrowing_limit)
            lending = tenant.nominal if tenant.lending_limit is None else tenant.lending_limit
            calibration = kept.calibration if kept else Calibration()
            cohort = self._cohorts[tenant.cohort]
            self._accounts[tenant.name] = _Account(own, borrowable, lending, cohort, now_s, calibration)
        for cohort in self._cohorts.values():
            cohort.accounts = [account for account in self._accounts.values() if account.cohort is cohort]
            cohort.spare.resize(sum(account.lending_per_minute for account in cohort.accounts))

    def balances(self) -> dict[str, float]:
        self._refill()
        return {name: account.own.tokens for name, account in self._accounts.items()}

    def lower_to(self, balances: Mapping[str, float]) -> None:
        """Takes over what another replica has seen spent."""
        for name, tokens in self.balances().items():
            self._accounts[name].own.tokens = min(tokens, balances.get(name, tokens))

    def levels(self) -> Levels:
        self._refill()
        return Levels(
            own=_not_full({name: account.own for name, account in self._accounts.items()}),
            borrowable=_not_full({name: account.borrowable for name, account in self._accounts.items()}),
            spare=_not_full({name: cohort.spare for name, cohort in self._cohorts.items()}),
        )

    def restore(self, levels: Levels, age_s: float) -> None:
        """Takes over the levels of `age_s` ago, refilled since. It never gives back what has been spent here."""
        current = self.levels()
        for name, cohort in self._cohorts.items():
            cohort.spare.tokens = min(cohort.spare.per_minute, levels.spare.get(name, inf))
        for name, account in self._accounts.items():
            account.own.tokens = min(account.own.per_minute, levels.own.get(name, inf))
            account.borrowable.tokens = min(account.borrowable.per_minute, levels.borrowable.get(name, inf))
            account.filled_at_s -= age_s
            account.refill(self._clock())
            account.own.tokens = min(account.own.tokens, current.own.get(name, inf))
            account.borrowable.tokens = min(account.borrowable.tokens, current.borrowable.get(name, inf))

    def refusal(self, request: Request) -> Refusal | None:
        """What a request with a body would get now, if its tenant has run out."""
        account = self._account(request)
        return account.refusal() if account and not account.buckets(self._clock()) else None

    def admit(self, request: Request) -> Charge | Refusal | None:
        """None for a request that no quota covers."""
        if request.bodyless or not (account := self._account(request)):
            return None
        buckets = account.buckets(self._clock())
        return Charge(buckets, Estimate(request, account.calibration)) if buckets else account.refusal()

    def charge(self, request: Request) -> Charge | None:
        """For a request that another replica admitted."""
        if not (account := self._account(request)):
            return None
        return Charge(account.buckets(self._clock()) or (account.own,), Estimate(request, account.calibration))

    def _account(self, request: Request) -> _Account | None:
        return self._accounts.get(request.tenant) or self._accounts.get(ANY_TENANT)

    def _refill(self) -> None:
        now_s = self._clock()
        for account in self._accounts.values():
            account.refill(now_s)


def _not_full(buckets: Mapping[str, _Bucket]) -> dict[str, int]:
    return {name: round(bucket.tokens) for name, bucket in buckets.items() if bucket.tokens <= bucket.per_minute - 1}
