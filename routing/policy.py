"""The public interface for routing policies. docs/policies.md shows how to write and install one."""

from routing.kv_cache.views import CacheView
from routing.latency.model import Forecast
from routing.model.load import Load
from routing.model.outcome import Outcome, Reason, Refusal
from routing.model.placement import Choice, Hold
from routing.model.request import Request, Ticket
from routing.model.views import AttemptView, EndpointView
from routing.policies.interface import Policy, PoolView, Query
from routing.policies.signals import Signals

__all__ = [
    "AttemptView",
    "CacheView",
    "Choice",
    "EndpointView",
    "Forecast",
    "Hold",
    "Load",
    "Outcome",
    "Policy",
    "PoolView",
    "Query",
    "Reason",
    "Refusal",
    "Request",
    "Signals",
    "Ticket",
]
