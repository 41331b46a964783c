"""A model server on the virtual clock."""

import pytest

from loadtest.engine.model import Profile
from loadtest.simulation.server import Callbacks, Server
from loadtest.simulation.timeline import Timeline
from loadtest.workloads.prompts import Transcript

PROFILE = Profile(api_request_ms=0, api_token_us=100)
PROMPT = Transcript().then("a second to tokenize", 10_000)


class Watched:
    def __init__(self):
        self.timeline = Timeline()
        self.events = []
        callbacks = Callbacks(*map(self._noting, ["first token", "finished", "lost"]))
        self.server = Server(PROFILE, True, self.timeline, callbacks)

    def run_until(self, until_s):
        self.timeline.at(until_s, lambda: None)
        while self.timeline.now_s < until_s:
            self.timeline.step()

    def _noting(self, kind):
        return lambda _job: self.events.append((kind, self.timeline.now_s))


def test_a_request_is_unseen_while_it_is_tokenized_and_its_first_token_waits_for_that():
    watched = Watched()
    watched.server.accept(PROMPT, 1, None)
    watched.run_until(0.99)
    load = watched.server.load()
    assert (load.queued_requests, load.running_requests, load.cache_queried_tokens_total) == (0, 0, 0)
    watched.run_until(5)
    assert watched.events[0] == ("first token", pytest.approx(1 + PROFILE.cold_prefill_s(10_000)))
    assert watched.server.load().cache_queried_tokens_total == 10_000


@pytest.mark.parametrize(("killed", "events"), [(False, []), (True, [("lost", 0.5)])])
def test_a_request_that_ends_while_it_is_tokenized_never_reaches_the_engine(killed, events):
    watched = Watched()
    job = watched.server.accept(PROMPT, 1, None)
    watched.run_until(0.5)
    if killed:
        watched.server.kill()
    else:
        watched.server.abort(job)
    watched.run_until(5)
    assert watched.events == events
    assert watched.server.load().cache_queried_tokens_total == 0
