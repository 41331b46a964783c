"""Checks the form on Locust's page, so that a slip is answered there and starts nothing."""

from collections.abc import Mapping
from typing import Any

import msgspec
from flask import jsonify, request
from locust.runners import STATE_INIT, STATE_STOPPED

from epp.common.errors import ConfigError
from loadtest.load.plan import Plan
from loadtest.load.target import check_target

FIELDS = ("load", "seed", "duration")  # Of the plan.


def guard_form(environment: Any) -> None:
    def check() -> Any:
        if request.method != "POST" or not request.path.endswith("/swarm"):
            return None
        problem = _problem_with(request.form, environment)
        return problem and jsonify(success=False, message=problem, host=environment.host)

    # Flask takes no hook once it has served a request, and Locust has not yet yielded to its server.
    environment.web_ui.app.before_request(check)


def _problem_with(form: Mapping[str, str], environment: Any) -> str | None:
    if environment.runner.state not in (STATE_INIT, STATE_STOPPED):
        return "A run cannot be changed while it goes on. Stop it, and start another."
    try:
        check_target(form.get("host", environment.host or ""))
    except ConfigError as error:
        return f"Host: {error}"
    try:
        plan = msgspec.convert(vars(environment.parsed_options) | dict(form), Plan, strict=False)
    except msgspec.ValidationError:
        return "The load and the duration must be numbers from 0 up, and the seed a whole number."
    try:
        plan.traffic().build(plan.load, plan.seed)
    except ConfigError as error:
        return str(error)
    return None
