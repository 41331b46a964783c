"""A tenant's tokens for a calendar day or month, in UTC. Like a quota, it admits while any are left."""

from collections.abc import Callable
from datetime import UTC, date, datetime, timedelta

from routing.config.pool import BudgetSettings
from routing.model.outcome import Allowance, Reason, Refusal

_ALL_SET_ASIDE = Refusal(
    Reason.BUDGET_EXCEEDED, "The rest of the tenant's budget is set aside for its open requests.", retry_after_s=1
)
_SHARE_SPENT = Refusal(
    Reason.BUDGET_EXCEEDED,
    "The replicas' store is away, and this one has used its share of the tenant's budget.",
    retry_after_s=10,
)


class Budget:
    def __init__(self, settings: BudgetSettings, unix_time: Callable[[], float]) -> None:
        self.settings = settings
        self._unix_time = unix_time
        self._counted = 0  # The ledger's sum at the last recount, and this replica's requests since.
        self._heard_of = 0  # Other replicas' requests since, until the ledger has them.
        self._assumed = 0  # For replicas that were not heard from, until the ledger has what they really spent.
        self._set_aside = 0
        self._may_fall = False
        self._first_day = date.min
        self._ends_at_unix_s = 0.0

    @property
    def first_day(self) -> date:
        """Of the current period."""
        self._seconds_left()
        return self._first_day

    @property
    def spent(self) -> int:
        self._seconds_left()
        return self._counted + self._heard_of

    def allowance(self) -> Allowance:
        limit_tokens = int(self.settings.tokens)
        remaining_tokens = limit_tokens - self.spent - self._assumed - self._set_aside
        return Allowance(limit_tokens, max(0, remaining_tokens), self._seconds_left())

    def refusal(self) -> Refusal | None:
        spent = self.spent
        if spent >= self.settings.tokens:
            message = f"The tenant has used its budget of tokens for this {self.settings.per}."
            return Refusal(Reason.BUDGET_EXCEEDED, message, self._seconds_left(), is_lasting=True)
        if spent + self._assumed >= self.settings.tokens:
            return _SHARE_SPENT
        return _ALL_SET_ASIDE if spent + self._assumed + self._set_aside >= self.settings.tokens else None

    def set_aside(self, tokens: int) -> None:
        self._set_aside += tokens

    def settle(self, set_aside: int, spent: int, assumed: int, from_replica: bool) -> None:
        """A request counts in the period in which it ends, as it does in the ledger."""
        self._seconds_left()
        self._set_aside -= set_aside
        self._assumed += assumed
        if from_replica:
            self._heard_of += spent
        else:
            self._counted += spent

    def recount(self, first_day: date, spent: int, has_replicas: bool) -> None:
        """Takes the ledger's sum since `first_day`, which may lack a request that has only just ended.

        `has_replicas` says that the ledger is up to date with the other replicas' ledgers.
        """
        if first_day != self.first_day:
            return
        self._counted = spent if self._may_fall else max(self._counted, spent)
        self._may_fall = False
        if has_replicas:
            self._heard_of = 0
            self._assumed = 0

    def lost_tenants(self) -> None:
        """Some who shared this budget now have their own, so the next recount may lower what is spent."""
        self._may_fall = True

    def _seconds_left(self) -> float:
        """Begins a new period if it is due."""
        now_unix_s = self._unix_time()
        if now_unix_s >= self._ends_at_unix_s:
            start = datetime.fromtimestamp(now_unix_s, UTC).replace(hour=0, minute=0, second=0, microsecond=0)
            if self.settings.per == "month":
                start = start.replace(day=1)
                end = (start + timedelta(days=31)).replace(day=1)
            else:
                end = start + timedelta(days=1)
            self._first_day = start.date()
            self._ends_at_unix_s = end.timestamp()
            self._counted = 0
            self._heard_of = 0
            self._assumed = 0
        return self._ends_at_unix_s - now_unix_s
