"""Envoy as a child process, which cannot outlive the picker.

Its admin socket and the xDS socket are made in a temporary folder that only this user can enter. From then on each is
reached through an open descriptor, so it does not matter if the folder fills up, or is removed or replaced.
"""

import asyncio
import logging
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections import deque
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import msgspec

from epp.common.errors import ConfigError
from epp.common.http_port import serving_on
from epp.gateway.envoy_admin import POLL_S, EnvoyAdmin
from epp.gateway.xds import XdsServer, xds_cluster
from epp.proxies.messages import Json
from epp.proxies.second_pass import is_notice_of_filter

FLUSH_TIMEOUT_S = 5.0
MAX_WORKERS = 4  # Enough for all the traffic that one picker can route.
_FLAGS = "--disable-hot-restart --drain-strategy immediate --drain-time-s 0 --log-level warn --log-format %v"
# The pipe on standard input closes however the picker ends, kill -9 included. Then a shell in the background
# removes the folder and kills its own process group, which holds only itself and Envoy.
_LEASH = 'exec 3<&0; (read -r _ <&3; rm -rf -- "$0"; kill -s KILL 0) >/dev/null 2>&1 & exec "$@"'

log = logging.getLogger("envoy")


class EnvoyProcess:
    def __init__(self, program: Path) -> None:
        if not (found := shutil.which(program)):
            raise ConfigError(f"--envoy: {program} is not a program that can be run.")
        self.xds = XdsServer()
        self.pid: int | None = None
        self._program = found
        self._held = AsyncExitStack()
        self._folder: Path | None = None
        self._admin: EnvoyAdmin | None = None
        self._last_lines: deque[str] = deque(maxlen=5)

    async def run(self, bootstrap: Json) -> None:
        """Runs until it is stopped or cancelled, and raises ConfigError if Envoy ends first."""
        async with self._held:
            try:
                temporary = tempfile.TemporaryDirectory(prefix="epp-", ignore_cleanup_errors=True)
                folder = self._folder = Path(self._held.enter_context(temporary))
                listener = self._held.enter_context(socket.socket(socket.AF_UNIX))
                listener.bind(str(folder / "xds"))
                xds_fd = self._pin(folder / "xds")
                whole = _with_own_sockets(bootstrap, admin=str(folder / "admin"), xds=_path_of(xds_fd))
                await asyncio.to_thread((folder / "bootstrap.json").write_bytes, msgspec.json.encode(whole))
            except OSError as cause:
                raise ConfigError(f"cannot make Envoy's temporary folder: {cause}. Set TMPDIR to another.") from None
            async with serving_on(self.xds, listener):
                await self._run_process(folder, xds_fd)

    async def started(self) -> None:
        while not (self._folder and (self._folder / "admin").exists()):
            await asyncio.sleep(POLL_S)
        self._admin = EnvoyAdmin(_path_of(self._pin(self._folder / "admin")))
        await self._admin.until_live()

    async def stop(self, delay_s: float) -> None:
        if self._admin:
            await self._admin.stop(delay_s)

    @property
    def _has_quit(self) -> bool:
        """At our request. On its way out Envoy warns of each xDS request that it drops."""
        return bool(self._admin and self._admin.has_quit)

    def _pin(self, socket_path: Path) -> int:
        descriptor = os.open(socket_path, os.O_PATH)
        self._held.callback(os.close, descriptor)
        return descriptor

    async def _run_process(self, folder: Path, xds_fd: int) -> None:
        workers = min(MAX_WORKERS, os.cpu_count() or 1)
        command = [self._program, "--config-path", str(folder / "bootstrap.json"), "--concurrency", str(workers)]
        # Not the loop's own subprocesses: with `pass_fds`, uvloop leaks a copy of stderr, which then never ends.
        process = subprocess.Popen(
            ["/bin/sh", "-c", _LEASH, folder, *command, *_FLAGS.split()],
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[xds_fd],
            start_new_session=True,  # So that Ctrl-C reaches only the picker, which lets open streams finish.
        )
        self.pid = process.pid
        assert process.stdin
        try:
            lines = asyncio.StreamReader(limit=sys.maxsize)  # One line may quote a whole resource.
            protocol = asyncio.StreamReaderProtocol(lines)
            await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, process.stderr)
            async for line in lines:
                if not is_notice_of_filter(text := line.decode(errors="replace").strip()) and not self._has_quit:
                    self._last_lines.append(text[:2000])
                    log.warning("%s", text)
            status = await asyncio.to_thread(process.wait)
            if not self._has_quit:
                raise ConfigError(f"Envoy ended with status {status}. {' '.join(self._last_lines)}".strip())
        finally:
            await self._flush()
            process.stdin.close()
            await asyncio.to_thread(process.wait)

    async def _flush(self) -> None:
        if self._admin:
            with suppress(TimeoutError):
                async with asyncio.timeout(FLUSH_TIMEOUT_S):
                    await self._admin.until_idle()


def _path_of(descriptor: int) -> str:
    return f"/proc/self/fd/{descriptor}"


def _with_own_sockets(bootstrap: Json, admin: str, xds: str) -> Json:
    static = bootstrap["static_resources"]
    return bootstrap | {
        "node": {"id": "epp", "cluster": "epp"},
        "admin": {"address": {"pipe": {"path": admin}}},
        "static_resources": static | {"clusters": [*static["clusters"], xds_cluster(xds)]},
    }
