"""What an exchange needs from the rest of the picker."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from epp.config.model import Config
from epp.dataplane.auth.keys import ApiKey, Keyring
from epp.dataplane.bodies.history import REMEMBERED_HISTORIES, KnownHistories
from epp.dataplane.bodies.prompt_secret import PromptSecret
from epp.dataplane.extproc.local_replies import LocalReply
from routing.model.bounded_dict import BoundedDict
from routing.model.request import Request
from routing.model.reservation import Reservation
from routing.router import Router


class Stream(Protocol):
    """One gRPC stream, as a transport offers it. Neither method may block, raise or call back into the exchange."""

    def send(self, message: bytes) -> None: ...

    def finish(self) -> None:
        """Ends the stream with OK, after all that was sent."""


class Tap(Protocol):
    """Records one response, for a request whose capture was asked for."""

    def feed(self, chunk: bytes) -> None: ...

    def close(self, content_type: str) -> None: ...


@dataclass(slots=True)
class Context:
    router: Router
    config: Config
    # Behind our own Envoy, replies also name the pool and the model, and list fallbacks.
    gateway: bool = False
    keyring: Keyring | None = None
    list_models: Callable[[str, ApiKey | None], LocalReply] | None = None  # Given the path.
    open_tap: Callable[[Reservation, bytes], Tap | None] | None = None
    # Hear of requests that were answered before they reached the router.
    turned_away: list[Callable[[Request, LocalReply], None]] = field(default_factory=list)
    histories: KnownHistories = field(default_factory=lambda: BoundedDict(REMEMBERED_HISTORIES))
    prompt_secret: PromptSecret = field(default_factory=PromptSecret.new)
    buffered_bytes: int = 0
    # For each upload that has more to come: when it began, and how to refuse it. The oldest is first.
    arriving: dict[object, tuple[float, Callable[[LocalReply], None]]] = field(default_factory=dict)
    unsent_bytes: Callable[[], int] = lambda: 0  # A body stays in the transport until the proxy has read it.
    open_exchanges: int = 0
    # Runs the first off the event loop, then gives the second a way to its result. None: there is no loop to spare.
    run_aside: Callable[[Callable[[], Any], Callable[[Callable[[], Any]], None]], None] | None = None
