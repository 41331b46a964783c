"""An exchange over a router, driven as a proxy would drive it."""

from pathlib import Path

from epp.config.model import Config
from epp.dataplane.auth.keys import Authenticator
from epp.dataplane.bodies.reader import BodyReader
from epp.dataplane.extproc.events import Events
from epp.dataplane.extproc.exchange import Exchange
from epp.dataplane.extproc.second_pass import SecondPasses
from epp.dataplane.extproc.settings import ExchangeSettings
from epp.dataplane.extproc.upload import BodyBudget
from routing.config.schema import from_plain
from tests.support import extproc
from tests.support.routing import Fleet

CAPTURES = Path(__file__).parents[1] / "captures"


class Desk:
    """A picker with no transport. `config` holds top-level settings; the keywords are the pool's."""

    def __init__(self, specs=2, config=None, **settings):
        self.fleet = Fleet(specs, **settings)
        plain = {"pools": [{"name": "chat", "endpoints": []}], **(config or {})}
        self.config = from_plain(plain, Config)
        self.authenticator = Authenticator()
        self.budget = BodyBudget(self.config.limits, self.fleet.router.clock)
        self.second_passes = SecondPasses(self.fleet.router, self.config.limits, self.fleet.wake_at)
        self.fleet.on_tick.append(self.second_passes.tick)
        self.reader = BodyReader()
        self.events = Events()
        self.settings = ExchangeSettings(self.config)
        self.reservations = self.fleet.router.granted

    def open_exchange(self, stream):
        parts = self.authenticator, self.budget, self.second_passes, self.reader, self.events, self.settings
        return Exchange(self.fleet.router, *parts, None, stream)

    def open(self, *messages):
        call = Call(self.open_exchange)
        call.say(*messages)
        return call

    def post(self, body=None, **headers_message):
        return self.open(extproc.request_headers(**headers_message), extproc.request_body(body or extproc.chat_body()))


class Call:
    def __init__(self, open_exchange):
        self.replies = []
        self.finished = False
        self.exchange = open_exchange(self)

    def send(self, message):
        assert not self.finished
        self.replies.append(extproc.Reply(message))

    def later(self, step):
        step()

    def is_local(self):
        return True

    def finish(self):
        self.finished = True

    def say(self, *messages):
        """Gives the replies that these messages drew."""
        before = len(self.replies)
        for message in messages:
            self.exchange.receive(bytes(message))
        return self.replies[before:]
