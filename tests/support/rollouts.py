"""Rollout settings, as they are written in a configuration file."""

ERRORS = {"name": "errors", "measure": "ErrorRate", "operator": "LTE", "threshold": "0.05"}
PACE = {"name": "pace", "measure": "TimePerOutputToken", "relativeToStable": True, "operator": "LT", "threshold": 2}
FIRST_TOKEN = {**PACE, "name": "first token", "measure": "TimeToFirstToken"}
ALL = {"traffic": 100}


def canary(*steps, stable=None, **fields):
    return {"stableRevision": stable, "groups": [{"canary": {"steps": steps, **fields}}]}


def analysed(traffic, *metrics, bake=None, **fields):
    analysis = {"interval": 10, "failureLimit": 1, "metrics": metrics or [ERRORS], **fields}
    return {"traffic": traffic, "capacity": 1, "analysis": analysis, "pause": {"duration": bake}}


def manual(traffic):
    return {"traffic": traffic, "capacity": 1, "pause": {}}
