"""The flags that say what traffic a run sends."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Annotated

from cyclopts import Parameter

from epp.common.errors import ConfigError
from loadtest.arguments import ABOVE_ZERO, FROM_ZERO, SEVERAL
from loadtest.workloads.mixes import open_workload
from loadtest.workloads.model import MAX_PAUSE_S, Source, Workload
from loadtest.workloads.sdk import DEFAULT_RETRIES, DEFAULT_TIMEOUT_S, Sdk, SdkName

_open_once = cache(open_workload)


@Parameter(name="*", group="Traffic")
@dataclass(frozen=True, kw_only=True)
class Traffic:
    workload: str = "agents"
    """agents, chat, reasoning, batch, shared-prefix, hot-prefix, unique, bursts; the mixes mixed, priority, tenants
    and objectives; or the path of a trace, a capture or a mix."""
    load: Annotated[tuple[float, ...], ABOVE_ZERO, SEVERAL] = ()
    """Users, requests a second, or a multiple of a trace's speed or of a mix. Give several to sweep."""
    seed: Annotated[tuple[int, ...], SEVERAL] = (1,)
    """Give several to average over them."""
    duration: Annotated[float | None, ABOVE_ZERO] = None
    """Seconds after which no turn is begun."""
    warm_up: Annotated[float | None, FROM_ZERO] = None
    """Seconds at the start that are not scored."""
    max_pause: Annotated[float, ABOVE_ZERO] = MAX_PAUSE_S
    """Seconds to which a user's longer pauses are cut."""
    max_prompt_tokens: Annotated[int | None, ABOVE_ZERO] = None
    """Cut longer prompts, for servers with a small context window."""
    max_output_tokens: Annotated[int | None, ABOVE_ZERO] = None
    """Cut longer replies."""
    sdk: SdkName | None = None
    """Time out, retry and honour Retry-After as this SDK does. The next three flags imply openai."""
    sdk_timeout: Annotated[float | None, ABOVE_ZERO] = None
    """Seconds of silence after which a client gives an attempt up. The SDKs' default is 600."""
    sdk_retries: Annotated[int | None, FROM_ZERO] = None
    """Retries of each request. The SDKs' default is 2."""
    retry_streams: Annotated[bool, Parameter(negative=())] = False
    """Also retry a stream that breaks or falls silent, as agents do and the SDKs do not."""

    @property
    def source(self) -> Source:
        return _open_once(self.workload)

    @property
    def loads(self) -> list[float]:
        return sorted(set(self.load)) or [self.source.default_load]

    @property
    def seeds(self) -> list[int]:
        return list(dict.fromkeys(self.seed))

    @property
    def client(self) -> Sdk | None:
        if not (self.sdk or self.sdk_timeout or self.sdk_retries is not None or self.retry_streams):
            return None
        retries = DEFAULT_RETRIES if self.sdk_retries is None else self.sdk_retries
        return Sdk(self.sdk or "openai", self.sdk_timeout or DEFAULT_TIMEOUT_S, retries, self.retry_streams)

    def build(self, load: float, seed: int) -> Workload:
        workload = self.source.workload(load, seed, self.duration, self.max_pause).limited(scored_from_s=self.warm_up)
        if not workload.scored_from_s < workload.until_s:
            raise ConfigError(f"--warm-up must be shorter than the run's {workload.until_s:g} s.")
        return replace(workload.clipped(self.max_prompt_tokens, self.max_output_tokens), sdk=self.client)

    def describe(self) -> list[str]:
        """What sets this traffic apart from the workload as it comes, for a report's heading."""
        parts = []
        if self.max_pause != MAX_PAUSE_S:
            parts.append(f"pauses of up to {self.max_pause:g} s")
        if self.max_prompt_tokens:
            parts.append(f"prompts cut to {self.max_prompt_tokens} tokens")
        if self.max_output_tokens:
            parts.append(f"replies cut to {self.max_output_tokens} tokens")
        if sdk := self.client:
            streams = ", of streams too" if sdk.retries_streams else ""
            parts.append(f"{sdk.name} clients with a timeout of {sdk.timeout_s:g} s and {sdk.retries} retries{streams}")
        return parts
