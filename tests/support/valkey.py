"""A real Valkey on loopback, which saves nothing."""

import tempfile
from contextlib import contextmanager

from tests.support.processes import running
from tests.support.tools import program


@contextmanager
def valkey(port, *flags):
    command = [program("valkey-server"), "--bind", "127.0.0.1", "--save", "", "--port", port, *flags]
    with tempfile.TemporaryDirectory() as folder, running(command, cwd=folder) as process:
        process.until(lambda: "Ready to accept" in process.output)
        yield process


def over_tls(port, pair):
    """Flags. `pair` is a folder from `write_pair`."""
    files = "--tls-cert-file", pair / "tls.crt", "--tls-key-file", pair / "tls.key"
    return "--tls-port", port, *files, "--tls-auth-clients", "no"
