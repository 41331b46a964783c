"""`epp load --web`, used in a browser."""

import json
import re
import signal
from contextlib import contextmanager

import httpx
import pytest
from playwright.sync_api import expect

from loadtest.harness.ports import free_port
from tests.support.browser import browser_page
from tests.support.processes import EPP, running
from tests.support.stack import model_servers

expect.set_options(timeout=30_000)


class Session:
    def __init__(self, server, command, page, url, report_file):
        self.server = server
        self.command = command
        self.page = page
        self._url = url
        self._report_file = report_file

    def requests(self):
        return sum(request.method == "POST" for request in self.server.received)

    def statistics(self):
        return httpx.get(f"{self._url}/stats/requests").json()

    def wait_until_stopped(self):
        """Locust's page stops asking for news if it happens to see the state between running and stopped."""
        # Locust caches its statistics for 2 s, so only a new page is sure to be of this run.
        self.command.until(lambda: re.search(r'"state": ?"stopped"', httpx.get(self._url).text))
        self.command.until(lambda: self.statistics()["state"] == "stopped")
        self.page.goto(self._url)
        expect(self.page.get_by_role("banner")).to_contain_text(re.compile("stopped", re.IGNORECASE))

    def submit(self, **fields):
        if not self.page.locator("input[name=host]").is_visible():
            self.page.get_by_role("button", name="New").click()
            self.page.get_by_text("Custom parameters").click()
        for name, value in fields.items():
            self.page.fill(f"input[name={name}]", str(value))
        self.page.get_by_role("button", name="Start").click()

    def run(self, **fields):
        before = self.requests()
        self.submit(**fields)
        self.command.until(lambda: self.requests() > before)

    def finish(self, status=0):
        self.command.send_signal(signal.SIGINT)
        assert self.command.wait(60) == status, self.command.output
        return json.loads(self._report_file.read_text())


@pytest.fixture
def session(tmp_path):
    @contextmanager
    def start(*flags):
        brief = ["--workload=batch", "--load=2", "--duration=1", "--warm-up=0", "--max-prompt-tokens=50"]
        port = free_port()
        options = [*brief, "--max-output-tokens=5", "--web", port, "--json", tmp_path / "r.json", *flags]
        with (
            browser_page() as page,
            model_servers(speed=1, record=10_000) as [server],
            running([*EPP, "load", f"http://{server.address}", *options]) as command,
        ):
            started = Session(server, command, page, f"http://127.0.0.1:{port}", tmp_path / "r.json")
            command.until(started.requests)
            started.wait_until_stopped()
            yield started

    return start


@pytest.mark.parametrize("workers", [0, 1])
def test_requests_that_are_stuck_when_stop_is_pressed_count_as_failed_and_give_no_capacity(session, workers):
    with session(f"--workers={workers}", "--require=requests>0") as web:
        web.server.fail("hang")
        before = web.requests()
        web.run(load=4, duration=8)
        web.command.until(lambda: web.requests() == before + 4)
        web.page.get_by_role("button", name="Stop").click()
        web.command.until(lambda: web.statistics()["errors"])  # Workers report every few seconds.
        web.wait_until_stopped()
        web.page.get_by_role("tab", name="Failures").click()
        expect(web.page.get_by_text("still open when the run was stopped")).to_be_visible()
        report = web.finish(status=3)
        assert "was stopped, so it meets no threshold" in web.command.output
    whole, stopped = report["runs"]
    assert (whole["stopped"], whole["score"]["errors"]) == (False, {})
    assert (stopped["stopped"], stopped["score"]["errors"]) == (True, {"still open when the run was stopped": 4})
    assert report["capacity"] == {}


def test_a_slip_on_the_form_is_answered_there_and_runs_at_one_load_get_a_row_each(session):
    with session() as web:
        for fields, message in [
            ({"host": "ftp://127.0.0.1"}, "write the URL like"),
            ({"host": f"http://{web.server.address}", "load": "many"}, "must be numbers from 0 up"),
            ({"load": -1}, "must be numbers from 0 up"),
            ({"load": 2.5}, "whole number of users"),
        ]:
            web.submit(**fields)
            expect(web.page.get_by_role("alert")).to_contain_text(message)

        web.submit(load=2, host=f"http://127.0.0.1:{free_port()}")
        web.command.until(lambda: "That run is not counted" in web.command.output)
        web.wait_until_stopped()
        web.page.get_by_role("tab", name="Failures").click()
        expect(web.page.get_by_text("/v1/models")).to_be_visible()

        web.run(load=2, host=f"http://{web.server.address}")
        web.wait_until_stopped()
        report = web.finish()
        assert f"{web.server.address}, run 2" in web.command.output
    assert [(run["load"], run["repeat"], run["stopped"]) for run in report["runs"]] == [(2, 1, False), (2, 2, False)]
