import random
import ssl

import pytest
from hyperframe.frame import DataFrame

from epp.config.options import Tls
from loadtest.fuzz.raw_client import MAX_FRAME, Echo, framed


@pytest.mark.parametrize("tls", [None, Tls()], ids=["plain", "TLS"])
async def test_connections_that_stop_partway_through_frames_keep_their_own_bytes(h2_rig, tls):
    await h2_rig.start(Echo, tls=tls)
    context = None
    if tls:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    rng, sent, unwritten = random.Random(1), {}, {}
    # With no window, every reply is still queued when the buffer is used again.
    for client in [await h2_rig.raw(window=0, tls=context) for _ in range(3)]:
        stream_id = client.open()
        sent[client] = stream_id, [rng.randbytes(size) for size in (1, 40_000, 300, MAX_FRAME - 5, 20_000)]
        unwritten[client] = b"".join(
            DataFrame(stream_id, data[at : at + MAX_FRAME]).serialize()
            for data in map(framed, sent[client][1])
            for at in range(0, len(data), MAX_FRAME)
        )
    bystander = await h2_rig.raw(tls=context)
    while any(unwritten.values()):
        for client, data in unwritten.items():
            size = rng.choice([1, 8, 5000, 20_000])
            client.writer.write(data[:size])
            unwritten[client] = data[size:]
        await bystander.settle()
    for client, (stream_id, messages) in sent.items():
        client.set_window(2**20)
        await client.settle()
        await client.settle()
        assert client.streams[stream_id].messages == messages
