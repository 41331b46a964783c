"""The picker seldom runs the garbage collector, so what holds a buffer or a body must be freed without it."""

import gc

import pytest

from epp.config.options import Tls
from epp.dataplane.extproc.exchange import Exchange
from epp.dataplane.transport.http2.connection import Connection
from epp.dataplane.transport.http2.stream import H2Stream
from tests.epp.transport.calls import generating
from tests.epp.transport.test_tls import trusting
from tests.support.certificates import write_pair
from tests.support.observed import eventually


@pytest.fixture
def alive():
    def count():
        return sum(type(thing) in (Connection, H2Stream, Exchange) for thing in gc.get_objects())

    gc.collect()
    gc.disable()
    before = count()
    yield lambda: count() - before
    gc.enable()


@pytest.mark.parametrize("secure", [False, True])
async def test_a_closed_connection_and_its_streams_are_freed_at_once(h2_rig, alive, tmp_path, secure):
    await h2_rig.start(tls=Tls(write_pair(tmp_path)) if secure else None)
    channel = h2_rig.channel(credentials=trusting(tmp_path) if secure else None)
    _call = await generating(channel)
    assert alive() == 3
    await h2_rig.server.drain(0)
    await eventually(lambda: alive() == 0)
