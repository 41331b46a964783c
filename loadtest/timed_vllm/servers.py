"""Starts timed vLLM servers on loopback."""

import os
import ssl
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import httpx
import msgspec

from epp.common.errors import ConfigError
from epp.config.options import LOOPBACK
from loadtest.engine.model import Profile
from loadtest.harness.ports import check_free, free_port
from loadtest.harness.processes import child
from loadtest.model_server.server import DEFAULT_OUTPUT_TOKENS
from loadtest.timed_vllm.forward_pass import ExecutorConfig
from loadtest.timed_vllm.install import Installation
from loadtest.workloads.prompts import REPLY_WORDS

BLOCK_TOKENS = 64  # As in the simulator.
START_TIMEOUT_S = 600
# After the first token, vLLM sends this many at a time. It spares the CPU, and moves no scored time.
_STREAM_INTERVAL = 8
# The messages' text and nothing else, so that a prompt has exactly the tokens that its workload intends.
_CHAT_TEMPLATE = "{% for message in messages %}{{ message['content'] or '' }}{% endfor %}"
_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_SERVER_DEV_MODE": "1",  # For /reset_prefix_cache.
    "VLLM_HOST_IP": LOOPBACK,
    "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1",
    "VLLM_USE_V2_MODEL_RUNNER": "0",  # The executor reads steps as the first runner is given them.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "PYTHONNOUSERSITE": "1",
}


@dataclass(frozen=True)
class Fleet:
    addresses: list[str]
    lost_time_file: Path
    pids: Sequence[int] = ()  # Of each one's API server.

    def lost_s(self) -> float:
        """How far the mean server has fallen behind its profile, for want of CPU."""
        return sum(map(float, self.lost_time_file.read_text().split())) / len(self.addresses)


def context_window(profile: Profile) -> int:
    """The cache's whole blocks, less the one that vLLM keeps as a placeholder."""
    return (profile.kv_cache_tokens // BLOCK_TOKENS - 1) * BLOCK_TOKENS


@contextmanager
def timed_vllm(
    installation: Installation,
    ports: Sequence[int],
    profile: Profile,
    model: str,
    flags: Sequence[str] = (),
    tls: ssl.SSLContext | None = None,
) -> Iterator[Fleet]:
    """A server on each port, where 0 is any free one. Entered once all are healthy.

    `flags` are for vLLM. If they turn TLS on, `tls` is how a client reaches it.
    """
    if profile.offload_tokens:
        raise ConfigError("timed vLLM has no offload cache. Leave `offloadTokens` out of the engine file.")
    installation.check()
    ports = [port or free_port() for port in ports]
    for port in ports:
        check_free(f"port {port}", LOOPBACK, port)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        # vLLM must import our executor, but none of the libraries that may be installed beside it.
        for package in "loadtest", "routing":
            (folder / package).symlink_to(str(files(package)))
        # A user's own VLLM_ variables could override the profile, or ask for an API key.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("VLLM_")}
        environment = inherited | _ENVIRONMENT | {"PYTHONPATH": str(folder)}
        lost_time_file = folder / "lost_time"
        lost_time_file.touch()
        log_file = folder / "log"
        log = stack.enter_context(log_file.open("ab"))
        servers = {}
        for port in ports:
            command = [*_command(installation, port, profile, model, lost_time_file), *flags]
            server = child(command, stdout=log, stderr=log, env=environment, cwd=folder)
            servers[f"{LOOPBACK}:{port}"] = stack.enter_context(server)
        deadline_s = time.monotonic() + START_TIMEOUT_S
        if not all(_becomes_healthy(address, tls, process, deadline_s) for address, process in servers.items()):
            raise ConfigError(f"vLLM did not start:\n{log_file.read_text(errors='replace')[-3000:]}")
        yield Fleet(list(servers), lost_time_file, [process.pid for process in servers.values()])


def _command(installation: Installation, port: int, profile: Profile, model: str, lost_time_file: Path) -> list[object]:
    for_executor = ExecutorConfig(profile, "".join(REPLY_WORDS), DEFAULT_OUTPUT_TOKENS, str(lost_time_file))
    return [
        installation.python,
        # `vllm serve` fails in this build, whose distribution has another name.
        *("-m", "vllm.entrypoints.launchers.api_server.entry"),
        f"--host={LOOPBACK}",
        f"--port={port}",
        f"--model={installation.model}",
        f"--served-model-name={model}",
        f"--chat-template={_CHAT_TEMPLATE}",
        "--distributed-executor-backend=loadtest.timed_vllm.executor.TimedExecutor",
        f"--additional-config={msgspec.json.encode(for_executor).decode()}",
        f"--max-model-len={context_window(profile)}",
        f"--max-num-seqs={min(profile.max_running, profile.step_tokens)}",
        f"--max-num-batched-tokens={profile.step_tokens}",
        f"--block-size={BLOCK_TOKENS}",
        f"--stream-interval={_STREAM_INTERVAL}",
        "--enable-prefix-caching",
        "--enable-prompt-tokens-details",
        "--enforce-eager",
        "--no-async-scheduling",
        "--disable-uvicorn-access-log",
    ]


def _becomes_healthy(
    address: str, tls: ssl.SSLContext | None, process: "subprocess.Popen[bytes]", deadline_s: float
) -> bool:
    with httpx.Client(trust_env=False, verify=tls or True) as client:
        while time.monotonic() < deadline_s and process.poll() is None:
            with suppress(httpx.TransportError):
                if client.get(f"{'https' if tls else 'http'}://{address}/health").is_success:
                    return True
            time.sleep(0.2)
    return False
