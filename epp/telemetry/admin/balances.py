"""What each tenant has left of its quota and its budget, for `epp status` and the live page."""

import heapq
from typing import Any, NamedTuple

from msgspec.structs import asdict

from routing.admission.budgets import Budget
from routing.admission.quotas import Quotas
from routing.model.outcome import Allowance

MAX_TENANTS = 200  # Those with the smallest share left are kept.


class _Balance(NamedTuple):
    share_left: float
    tenant: str
    quota: Allowance | None
    budget: Budget | None


def balances(quotas: Quotas) -> dict[str, Any]:
    by_quota = quotas.allowances()
    names = by_quota.keys() | quotas.budgets.keys()
    lowest = heapq.nsmallest(MAX_TENANTS, (_balance(n, by_quota.get(n), quotas.budgets.get(n)) for n in names))
    return {
        "tenant_count": len(names),
        "tenants": [
            {"name": tenant, "quota": quota, "budget": budget and _plain(budget)}
            for _, tenant, quota, budget in sorted(lowest, key=lambda balance: balance.tenant)
        ],
    }


def _balance(tenant: str, quota: Allowance | None, budget: Budget | None) -> _Balance:
    allowances = filter(None, (quota, budget.allowance() if budget else None))
    share_left = min(allowance.remaining_tokens / max(1, allowance.limit_tokens) for allowance in allowances)
    return _Balance(share_left, tenant, quota, budget)


def _plain(budget: Budget) -> dict[str, Any]:
    return asdict(budget.allowance()) | {"per": budget.settings.per, "spent_tokens": budget.spent}
