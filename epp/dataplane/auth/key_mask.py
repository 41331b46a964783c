"""Hides a server's key in an error that quotes it. Lengths do not change, so `content-length` stays true."""

import re

# A quote that is escaped or cut short no longer holds the whole key, but still holds its long runs.
_LONG_RUN = re.compile(rb"[A-Za-z0-9]{8,}")
MAX_HELD_BYTES = 2**16


class KeyMask:
    def __init__(self, key: str) -> None:
        self._key = key.encode()
        self._secrets = [self._key, *sorted(_LONG_RUN.findall(self._key), key=len, reverse=True)]
        self._held = b""

    def in_headers(self, headers: dict[str, str]) -> list[tuple[str, str]]:
        """Those that must change."""
        names = (name for name in headers if name[0] != ":" and name != "content-length")
        masked = ((name, self._masked(headers[name].encode()).decode()) for name in names)
        return [(name, value) for name, value in masked if value != headers[name]]

    def feed(self, chunk: bytes, last: bool) -> bytes:
        """Holds back an ending that could be the start of the key."""
        text = self._held + chunk
        ready = len(text.rstrip(self._key))
        if last or len(text) - ready > MAX_HELD_BYTES:
            ready = len(text)
        self._held = text[ready:]
        return self._masked(text[:ready])

    def _masked(self, text: bytes) -> bytes:
        for secret in self._secrets:
            text = text.replace(secret, b"*" * len(secret))
        return text
