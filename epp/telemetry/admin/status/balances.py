"""What each tenant has left of its quota and its budget, for `epp status` and the live page."""

import asyncio
import heapq
from typing import Any

from msgspec.structs import asdict

from routing.admission.budgets import Budget
from routing.admission.quotas import Balance, Quotas

MAX_TENANTS = 200  # Those with the smallest share left are kept.
TENANTS_A_TURN = 100  # Bounds how long the event loop is kept.


async def balances(quotas: Quotas) -> dict[str, Any]:
    ranked = []
    for count, balance in enumerate(quotas.each_balance(), 1):
        ranked.append((_share_left(balance), balance))
        if count % TENANTS_A_TURN == 0:
            await asyncio.sleep(0)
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
