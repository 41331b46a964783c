"""A tenant's tokens for a calendar day or month, in UTC. Like a quota, it admits while any are left."""

from collections.abc import Callable
from datetime import UTC, date, datetime, timedelta

from routing.config.pool import BudgetSettings
from routing.model.outcome import Allowance, Reason, Refusal

_ALL_SET_ASIDE = Refusal(
    Reason.BUDGET_EXCEEDED, "The rest of the tenant's budget is set aside for its open requests.", retry_after_s=1
)


class Budget:
    def __init__(self, settings: BudgetSettings, unix_time: Callable[[], float]) -> None:
        self.settings = settings
        self._unix_time = unix_time
        self._spent = 0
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
        return self._spent

    def allowance(self) -> Allowance:
        reset_s = self._seconds_left()
        return Allowance(self.settings.tokens, max(0, self.settings.tokens - self._spent - self._set_aside), reset_s)

    def refusal(self) -> Refusal | None:
        reset_s = self._seconds_left()
        if self._spent >= self.settings.tokens:
            message = f"The tenant has used its budget of tokens for this {self.settings.per}."
            return Refusal(Reason.BUDGET_EXCEEDED, message, reset_s, is_lasting=True)
        return _ALL_SET_ASIDE if self._spent + self._set_aside >= self.settings.tokens else None

    def set_aside(self, tokens: int) -> None:
        self._set_aside += tokens

    def settle(self, set_aside: int, spent: int) -> None:
        """A request counts in the period in which it ends, as it does in the ledger."""
        self._seconds_left()
        self._set_aside -= set_aside
        self._spent += spent

    def recount(self, first_day: date, spent: int) -> None:
        """Takes the ledger's sum since `first_day`. That lags behind other replicas, so it only raises our own."""
        if first_day == self.first_day:
            self._spent = spent if self._may_fall else max(self._spent, spent)
            self._may_fall = False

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
            self._spent = 0
        return self._ends_at_unix_s - now_unix_s
