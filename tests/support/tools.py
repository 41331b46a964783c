"""Real programs for the tests, installed from conda-forge into `.tools/` on first use.

Packages are downloaded once per user, into rattler's cache, and linked from there into each checkout.
"""

import asyncio
import fcntl
import functools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import rattler

TOOLS = Path(__file__).parents[2] / ".tools"
PACKAGES = {
    "etcd": "etcd",
    "helm": "kubernetes-helm>=4",
    "kube-apiserver": "kubernetes-server=1.34",
    "otel-tui": "otel-tui=0.7",
    "prometheus": "prometheus",
    "valkey-server": "valkey-server",
}


@functools.cache
def program(name):
    """The path of one of the programs in `PACKAGES`."""
    prefix, package = TOOLS / name, PACKAGES[name]
    installed = prefix / ".installed"
    prefix.mkdir(parents=True, exist_ok=True)
    with (TOOLS / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not installed.exists() or installed.read_text() != package:
            with ThreadPoolExecutor() as thread:  # the caller may already be inside an event loop
                thread.submit(asyncio.run, _install(package, prefix)).result()
            installed.write_text(package)
    return str(prefix / "bin" / name)


async def _install(package, prefix):
    records = await rattler.solve(["conda-forge"], [package], virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)
