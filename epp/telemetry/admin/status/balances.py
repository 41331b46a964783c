"""What each tenant has left of its quota and its budget, for `epp status` and the live page."""

import heapq
from typing import Any

from msgspec.structs import asdict

from epp.common.turns import steps_in_turns
from routing.admission.budgets import Budget
from routing.admission.quotas import Balance, Quotas

MAX_TENANTS = 200  # Those with the smallest share left are kept.


async def balances(quotas: Quotas) -> dict[str, Any]:
    ranked = [(_share_left(balance), balance) async for balance in steps_in_turns(quotas.each_balance())]
    lowest = sorted(balance for _, balance in heapq.nsmallest(MAX_TENANTS, ranked))
    return {
        "tenant_count": len(ranked),
        "tenants": [
            {"name": name, "quota": quota, "budget": budget and _plain(budget)} for name, quota, budget in lowest
        ],
    }


def _share_left(balance: Balance) -> float:
    allowances = filter(None, (balance.quota, balance.budget.allowance() if balance.budget else None))
    return min(allowance.remaining_tokens / max(1, allowance.limit_tokens) for allowance in allowances)


def _plain(budget: Budget) -> dict[str, Any]:
    return asdict(budget.allowance()) | {"per": budget.settings.per, "spent_tokens": budget.spent}
