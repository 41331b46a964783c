import asyncio
import ssl

import grpc
import pytest

from epp.common.errors import ConfigError
from epp.config.options import Tls
from epp.dataplane.transport.tls import server_context
from tests.epp.transport.calls import ask, echoes, generating, picked
from tests.support.certificates import write_pair
from tests.support.extproc import chat_body

AES_256 = "TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384"


async def handshake(port, newest=ssl.TLSVersion.TLSv1_3):
    """Like a proxy's: it names no server and verifies nothing."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode, context.maximum_version = False, ssl.CERT_NONE, newest
    context.set_alpn_protocols(["h2"])
    _, writer = await asyncio.open_connection("127.0.0.1", port, ssl=context)
    tls = writer.get_extra_info("ssl_object")
    seen = {"alpn": tls.selected_alpn_protocol(), "cipher": tls.cipher()[0]}
    seen["certificate"] = ssl.DER_cert_to_PEM_cert(tls.getpeercert(binary_form=True))
    writer.transport.abort()
    return seen


def trusting(folder):
    return grpc.ssl_channel_credentials((folder / "tls.crt").read_bytes())


async def test_the_self_signed_default_offers_h2(rig):
    server = await rig.start(tls=Tls())
    assert (await handshake(server.port))["alpn"] == "h2"


async def test_a_large_body_crosses_tls(rig, tmp_path):
    await rig.start(tls=Tls(write_pair(tmp_path)))
    body = chat_body("0123456789" * 500_000)
    assert (await picked(await ask(rig.channel(credentials=trusting(tmp_path)), body)))[1] == body


async def test_a_renewed_certificate_is_served_and_a_broken_one_is_not(rig, tmp_path, caplog):
    served = write_pair(tmp_path / "served")
    server = await rig.start(tls=Tls(served))
    call = await generating(rig.channel(credentials=trusting(served)))
    renewed = (write_pair(served) / "tls.crt").read_text()
    assert (await handshake(server.port))["certificate"] == renewed
    for broken in (write_pair(tmp_path / "other") / "tls.crt").read_text(), "", None:
        (served / "tls.crt").unlink() if broken is None else (served / "tls.crt").write_text(broken)
        seen = await handshake(server.port)
        assert (seen["certificate"], seen["alpn"]) == (renewed, "h2")
    assert "Keeping the last good certificate" in caplog.text
    mended = (write_pair(served) / "tls.crt").read_text()
    assert (await handshake(server.port))["certificate"] == mended
    assert await echoes(call)


async def test_a_bad_pair_stops_start_up(rig, tmp_path):
    with pytest.raises(ConfigError, match=r"tls\.crt: No such file"):
        await rig.start(tls=Tls(tmp_path))
    (write_pair(tmp_path) / "tls.key").write_text("not a key")
    with pytest.raises(ConfigError, match="its own unencrypted key"):
        await rig.start(tls=Tls(tmp_path))


@pytest.mark.parametrize(
    ("suite", "negotiated"),
    [
        (AES_256, "ECDHE-ECDSA-AES256-GCM-SHA384"),
        ("TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256", "ECDHE-RSA-AES128-GCM-SHA256"),
    ],
)
async def test_cipher_suites_are_honoured_or_refused_by_name(rig, suite, negotiated):
    if rig.transport == "grpcio":
        with pytest.raises(ConfigError, match="cannot honour --tls-cipher-suites"):
            await rig.start(tls=Tls(cipher_suites=(suite,)))
    else:
        server = await rig.start(tls=Tls(cipher_suites=(suite,)))
        assert (await handshake(server.port, ssl.TLSVersion.TLSv1_2))["cipher"] == negotiated


async def test_the_lowest_version_is_honoured_or_refused_by_name(rig):
    if rig.transport == "grpcio":
        with pytest.raises(ConfigError, match="cannot honour --tls-min-version"):
            await rig.start(tls=Tls(min_version="1.3"))
    else:
        server = await rig.start(tls=Tls(min_version="1.3"))
        assert await handshake(server.port)
        with pytest.raises((ssl.SSLError, ConnectionError)):
            await handshake(server.port, ssl.TLSVersion.TLSv1_2)


@pytest.mark.parametrize(
    ("suite", "said"),
    [("TLS_RSA_WITH_RC4_128_SHA", "RC4_128_SHA is not offered"), ("TLS_AES_128_GCM_SHA256", "cannot be turned off")],
)
def test_a_suite_that_cannot_be_honoured_is_named(suite, said):
    with pytest.raises(ConfigError, match=said):
        server_context(Tls(cipher_suites=(AES_256, suite)), ["h2"])
