"""Envoy as a child process, which cannot outlive the picker. Its files and its admin socket are in a private folder."""

import asyncio
import logging
import os
import shutil
import tempfile
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import httpx
import msgspec

from epp.common.errors import ConfigError
from epp.common.files import replace_file
from epp.proxies.messages import Json

POLL_S = 0.02
FLUSH_TIMEOUT_S = 5.0
MAX_WORKERS = 4  # More than one picker can keep busy.
_FLAGS = "--disable-hot-restart --drain-strategy immediate --drain-time-s 0 --log-level warn --log-format %v"
# The pipe on standard input closes however the picker ends, kill -9 included. Then a shell in the background
# removes the folder and kills its own process group, which holds only itself and Envoy.
_LEASH = 'exec 3<&0; (read -r _ <&3; rm -rf -- "$0"; kill -s KILL 0) >/dev/null 2>&1 & exec "$@"'

log = logging.getLogger("envoy")


class EnvoyProcess:
    def __init__(self, program: Path, folder: Path) -> None:
        self.folder = folder
        self._program = program
        self._socket = str(folder / "admin")
        transport = httpx.AsyncHTTPTransport(uds=self._socket, verify=False)
        self._admin = httpx.AsyncClient(transport=transport, base_url="http://envoy", trust_env=False)
        self._last_lines: deque[str] = deque(maxlen=5)

    async def write(self, name: str, content: Json) -> Path:
        """Envoy reads a file again when another is renamed to it."""
        await asyncio.to_thread(replace_file, self.folder / name, msgspec.json.encode(content))
        return self.folder / name

    async def ask(self, path: str, method: str = "GET") -> str:
        """Empty while Envoy is not there to answer."""
        with suppress(httpx.TransportError):
            return (await self._admin.request(method, path)).text
        return ""

    async def run(self, bootstrap: Json) -> None:
        """Runs until it is cancelled, and raises ConfigError if Envoy ends first."""
        own = {"node": {"id": "epp", "cluster": "epp"}, "admin": {"address": {"pipe": {"path": self._socket}}}}
        config = await self.write("bootstrap.json", bootstrap | own)
        workers = min(MAX_WORKERS, os.cpu_count() or 1)
        command = [str(self._program), "--config-path", str(config), "--concurrency", str(workers), *_FLAGS.split()]
        # In a session of its own, so that Ctrl-C reaches only the picker, which lets open streams finish.
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            "/bin/sh", "-c", _LEASH, self.folder, *command, stdin=pipe, stderr=pipe, start_new_session=True
        )
        assert process.stdin
        assert process.stderr
        try:
            async for line in process.stderr:
                self._last_lines.append(line.decode(errors="replace").strip())
                log.warning("%s", self._last_lines[-1])
            raise ConfigError(f"Envoy ended with status {await process.wait()}. {' '.join(self._last_lines)}".strip())
        finally:
            await self._flush()
            process.stdin.close()
            await process.wait()
            await self._admin.aclose()

    async def started(self) -> None:
        while not (await self.ask("/ready")).startswith("LIVE"):
            await asyncio.sleep(POLL_S)

    async def _flush(self) -> None:
        """The end of a reply that has left the picker may not have reached its client yet."""
        with suppress(TimeoutError):
            async with asyncio.timeout(FLUSH_TIMEOUT_S):
                unsent = r"/stats?filter=^http\.public\.downstream_(rq_active|cx_tx_bytes_buffered)$"
                while any(not line.endswith(" 0") for line in (await self.ask(unsent)).splitlines()):
                    await asyncio.sleep(POLL_S)


@asynccontextmanager
async def envoy_process(program: Path) -> AsyncIterator[EnvoyProcess]:
    if not (found := shutil.which(program)):
        raise ConfigError(f"--envoy: {program} is not a program that can be run.")
    with tempfile.TemporaryDirectory(prefix="epp-", ignore_cleanup_errors=True) as folder:
        yield EnvoyProcess(Path(found), Path(folder))
