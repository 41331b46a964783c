"""Which of a pool's endpoints answer requests, and which work on prompts for them. It holds under every algorithm."""

from collections.abc import Mapping
from typing import Literal

from routing.config.schema import Count, Name, Positive, Settings
from routing.config.scored import Scoring


class LabelRule(Settings, frozen=True):
    """An entry of Kubernetes' `matchExpressions`."""

    key: Name
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"] = "In"
    values: tuple[str, ...] = ()
    or_unlabelled: bool = False

    def __post_init__(self) -> None:
        if bool(self.values) != (self.operator in ("In", "NotIn")):
            raise ValueError(f"operator {self.operator} {'takes no' if self.values else 'needs'} `values`")

    def admits(self, labels: Mapping[str, str]) -> bool:
        value = labels.get(self.key)
        if value is None:
            return self.or_unlabelled or self.operator in ("NotIn", "DoesNotExist")
        if self.operator == "In":
            return value in self.values
        if self.operator == "NotIn":
            return value not in self.values
        return self.operator == "Exists"


_BOTH = ("both", "prefill-decode", "encode-prefill-decode")
DECODE_ROLE = LabelRule("llm-d.ai/role", values=("decode", *_BOTH), or_unlabelled=True)
PREFILL_ROLE = LabelRule("llm-d.ai/role", values=("prefill", "encode-prefill", *_BOTH))
ENCODE_ROLE = LabelRule("llm-d.ai/role", values=("encode", "encode-prefill", "encode-prefill-decode"))


class Prefill(Settings, frozen=True):
    """Names a second endpoint in `x-prefiller-host-port`, for the sidecar of the first to fetch the prompt from."""

    selector: tuple[LabelRule, ...] = (PREFILL_ROLE,)
    scored: Scoring = Scoring()
    min_prompt_tokens: Count = 0
    min_uncached_tokens: Count = 0  # On the endpoint that decodes.


class Encode(Settings, frozen=True):
    """For a prompt with media, names endpoints in `x-encoder-hosts-ports`, for the sidecar to have them encode it."""

    selector: tuple[LabelRule, ...] = (ENCODE_ROLE,)
    scored: Scoring = Scoring()
    max_endpoints: Positive = 1  # The sidecar deals a prompt's media out among them.


def admitted(labels: Mapping[str, str], selector: tuple[LabelRule, ...]) -> bool:
    return all(rule.admits(labels) for rule in selector)
