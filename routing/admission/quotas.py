"""Tenant quotas in tokens a minute, and the charge that a request makes on its tenant's quota and budget.

Each tenant has a bucket that holds a minute's worth. What overflows an idle tenant's bucket runs into its cohort's,
for others to borrow, so lent quota is back the moment its owner needs it. A request is admitted while any balance
is positive and may leave a debt: a large prompt is never locked out, and the long-run rate still holds.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from math import inf
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import replace

from routing.admission.budgets import Budget
from routing.admission.estimate import Estimate
from routing.config.pool import BudgetSettings, Tenant
from routing.kv_cache.calibration import Calibration
from routing.model.outcome import Allowance, Cost, Outcome, Reason, Refusal
from routing.model.request import Request

ANY_TENANT = "*"  # One quota that all unlisted tenants share.
_Tokens = Annotated[int, Meta(ge=-(2**63))]  # As read from a file. It must fit a float.


@dataclass(slots=True)
class _Bucket:
    per_minute: float = inf
    tokens: float = inf  # Full, at whatever size it is given.

    def resize(self, per_minute: float) -> None:
        self.per_minute = per_minute
        self.tokens = min(self.tokens, per_minute)

    def fill(self, tokens: float) -> float:
        """Returns what overflowed."""
        excess = self.tokens + tokens - self.per_minute
        overflow = excess if excess > 0 else 0.0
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

    def allowance(self, now_s: float) -> Allowance:
        """Its lenders are not refilled for this, so it may be able to borrow more than this says."""
        self.refill(now_s)
        own = self.own
        remaining = max(0, own.tokens) + max(0, min(self.borrowable.tokens, self.cohort.spare.tokens))
        reset_s = (own.per_minute - own.tokens) / own.per_minute * 60 if own.per_minute else 60
        return Allowance(int(own.per_minute + self.borrowable.per_minute), int(remaining), reset_s)

    def refusal(self, now_s: float) -> Refusal:
        wait_s = -self.own.tokens / self.own.per_minute * 60 if self.own.per_minute else 60
        message = "The tenant has used its quota of tokens a minute."
        return Refusal(Reason.QUOTA_EXCEEDED, message, max(1, wait_s), allowance=self.allowance(now_s))


@dataclass(slots=True)
class _Limits:
    """Of one entry in `tenants`, which has an account, a budget or both."""

    account: _Account | None
    budget: Budget | None
    calibration: Calibration  # Its own, so that no other tenant's text changes what it is charged.

    def admit(self, now_s: float) -> Sequence[_Bucket] | Refusal:
        """What the next request would be paid from."""
        if self.budget and (refusal := self.budget.refusal()):
            return replace(refusal, allowance=self.budget.allowance())
        if not self.account:
            return ()
        return self.account.buckets(now_s) or self.account.refusal(now_s)

    def allowance(self, now_s: float) -> Allowance | None:
        """Of the quota or the budget, whichever has fewer tokens left."""
        quota = self.account.allowance(now_s) if self.account else None
        budget = self.budget.allowance() if self.budget else None
        if quota and budget:
            return budget if budget.remaining_tokens <= quota.remaining_tokens else quota
        return quota or budget


class Charge:
    """What a request was estimated to cost, until it is known."""

    def __init__(
        self, limits: _Limits, buckets: Sequence[_Bucket], request: Request, from_replica: bool = False, times: int = 1
    ) -> None:
        """It is paid `times` over, the rest being for replicas that are not heard from."""
        self._limits = limits
        self._from_replica = from_replica
        self._times = times
        self._buckets = buckets
        self._estimate = Estimate(request, limits.calibration)
        for bucket in buckets:
            bucket.tokens -= times * self._estimate.tokens
        if limits.budget:
            limits.budget.set_aside(times * self._estimate.tokens)

    def allowance(self, now_s: float) -> Allowance | None:
        return self._limits.allowance(now_s)

    def settle(self, outcome: Outcome, had_first_token: bool) -> Cost | None:
        cost = self._estimate.settled(outcome, had_first_token)
        self._correct_to(cost.tokens if cost else 0)
        return cost

    def refund(self) -> None:
        self._correct_to(0)

    def _correct_to(self, tokens: int) -> None:
        for bucket in self._buckets:
            bucket.fill(self._times * (self._estimate.tokens - tokens))
        if budget := self._limits.budget:
            budget.settle(self._times * self._estimate.tokens, tokens, (self._times - 1) * tokens, self._from_replica)


class Balance(NamedTuple):
    tenant: str
    quota: Allowance | None
    budget: Budget | None


class Levels(Struct, frozen=True):
    """The tokens in each bucket that is not full. It is part of a stored format."""

    own: dict[str, _Tokens] = {}  # By tenant.
    borrowable: dict[str, _Tokens] = {}  # By tenant.
    spare: dict[str, _Tokens] = {}  # By cohort.
    other_replicas: Annotated[int, Meta(ge=0, lt=2**31)] = 0  # That shared them, for a start while the store is away.


class Quotas:
    def __init__(self, clock: Callable[[], float], unix_time: Callable[[], float]) -> None:
        self.budgets: dict[str, Budget] = {}  # By tenant.
        self.other_replicas: int | None = None  # When they were last heard from.
        self.is_cut_off = False  # Then each of them is taken to spend as much as this one does.
        self._clock = clock
        self._unix_time = unix_time
        self._tenants: Sequence[Tenant] = ()
        self._limits: dict[str, _Limits] = {}
        self._accounts: dict[str, _Account] = {}
        self._cohorts: dict[str, _Cohort] = {}

    def configure(self, tenants: Sequence[Tenant]) -> None:
        """Buckets and budgets outlive a reload, so it forgives no debt, and requests under way are still settled."""
        if tenants == self._tenants:
            return
        self._tenants = tenants
        self._configure_accounts()
        self.budgets = {tenant.name: self._budget(tenant.name, tenant.budget) for tenant in tenants if tenant.budget}
        earlier = self._limits
        self._limits = {}
        for tenant in tenants:
            account = self._accounts.get(tenant.name)
            budget = self.budgets.get(tenant.name)
            limits = earlier.get(tenant.name)
            if not limits or limits.account is not account or limits.budget is not budget:
                limits = _Limits(account, budget, limits.calibration if limits else Calibration())
            self._limits[tenant.name] = limits
        if (shared := self.budgets.get(ANY_TENANT)) and self._limits.keys() - earlier.keys():
            shared.lost_tenants()

    def each_balance(self) -> Iterator[Balance]:
        """A reload may come between two of them."""
        for name, limits in self._limits.items():
            yield Balance(name, limits.account.allowance(self._clock()) if limits.account else None, limits.budget)

    def recount(self, first_day: date, spent: Mapping[str, int], has_replicas: bool = True) -> None:
        """Gives the budgets whose period began on `first_day` what the ledger has since then, by tenant."""
        unlisted = sum(tokens for tenant, tokens in spent.items() if tenant == ANY_TENANT or tenant not in self._limits)
        for name, budget in self.budgets.items():
            budget.recount(first_day, unlisted if name == ANY_TENANT else spent.get(name, 0), has_replicas)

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
            other_replicas=(self.other_replicas or 0) if self._limits else 0,
        )

    def restore(self, levels: Levels, age_s: float) -> None:
        """Takes over the levels of `age_s` ago, refilled since. It never gives back what has been spent here."""
        current = self.levels()
        if self.other_replicas is None:
            self.other_replicas = levels.other_replicas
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
        limits = self._limits_of(request)
        return verdict if limits and isinstance(verdict := limits.admit(self._clock()), Refusal) else None

    def admit(self, request: Request) -> Charge | Refusal | None:
        """None for a request that no quota or budget covers."""
        if request.bodyless or not (limits := self._limits_of(request)):
            return None
        verdict = limits.admit(self._clock())
        if isinstance(verdict, Refusal):
            return verdict
        return Charge(limits, verdict, request, times=1 + (self.other_replicas or 0) if self.is_cut_off else 1)

    def charge(self, request: Request) -> Charge | None:
        """For a request that another replica admitted."""
        if not (limits := self._limits_of(request)):
            return None
        account = limits.account
        buckets = (account.buckets(self._clock()) or (account.own,)) if account else ()
        return Charge(limits, buckets, request, from_replica=True)

    def _limits_of(self, request: Request) -> _Limits | None:
        return self._limits.get(request.tenant) or self._limits.get(ANY_TENANT)

    def _configure_accounts(self) -> None:
        self._refill()
        now_s = self._clock()
        earlier = self._accounts
        self._accounts = {}
        names = {tenant.cohort for tenant in self._tenants}
        self._cohorts = {name: self._cohorts.get(name) or _Cohort() for name in sorted(names)}
        for cohort in self._cohorts.values():
            cohort.accounts = []
        for tenant in self._tenants:
            if tenant.nominal is None:
                continue
            cohort = self._cohorts[tenant.cohort]
            account = earlier.get(tenant.name) or _Account(_Bucket(), _Bucket(), 0, cohort, now_s)
            account.own.resize(tenant.nominal)
            account.borrowable.resize(tenant.borrowing_limit)
            account.lending_per_minute = tenant.nominal if tenant.lending_limit is None else tenant.lending_limit
            account.cohort = cohort
            cohort.accounts.append(account)
            self._accounts[tenant.name] = account
        for cohort in self._cohorts.values():
            cohort.spare.resize(sum(account.lending_per_minute for account in cohort.accounts))

    def _budget(self, name: str, settings: BudgetSettings) -> Budget:
        kept = self.budgets.get(name)
        if not kept or kept.settings.per != settings.per:
            return Budget(settings, self._unix_time)
        kept.settings = settings
        return kept

    def _refill(self) -> None:
        now_s = self._clock()
        for account in self._accounts.values():
            account.refill(now_s)


def _not_full(buckets: Mapping[str, _Bucket]) -> dict[str, int]:
    return {name: round(bucket.tokens) for name, bucket in buckets.items() if bucket.tokens <= bucket.per_minute - 1}
