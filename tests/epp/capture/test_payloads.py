import pytest

from epp.config.capture import PayloadLimit, Payloads
from epp.telemetry.capture.payloads import payload


@pytest.mark.parametrize("edge", [1024, 2**16])
def test_a_credential_is_removed_wherever_it_falls(edge):
    settings = Payloads(enabled=True, payload_config=PayloadLimit(1 if edge == 1024 else 0))
    for before in range(edge - 60, edge):
        content = b" " * before + b'"authorization_token": "QQQQQQQQ", "error": "ZZZZZZZZ"'
        data = payload("INPUT", content, "Application/JSON; charset=utf-8", [b"ZZZZZZZZ"], settings).data
        assert data.startswith(" ")
        assert not {"Q", "Z"} & set(data)


def test_half_a_credential_at_the_end_of_what_was_held_is_not_written():
    secret = b"Z" * 2000
    held = (b"error: " + secret * 5)[:9216]
    settings = Payloads(enabled=True, payload_config=PayloadLimit(1))
    assert "Z" not in payload("OUTPUT", held, "application/json", [secret], settings).data
