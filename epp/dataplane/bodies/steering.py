"""The body fields and headers by which a client can steer an engine, from vLLM's and SGLang's source.

They jump its queue, pick a rank or an adapter, make it connect to another host, or reach another request's state.
"""

from operator import attrgetter

from msgspec import Raw, Struct

from epp.dataplane.bodies.prompt_text import ABSENT, is_empty

STEERING_HEADERS = (  # By how their names start.
    "x-vllm-priority",
    "x-data-parallel-",
    "x-override-",
    "x-sgl-",
    "x-smg-routing-key",
)


class SteeringFields(Struct, gc=False):
    priority: Raw = ABSENT
    # vLLM
    kv_transfer_params: Raw = ABSENT
    ec_transfer_params: Raw = ABSENT
    vllm_xargs: Raw = ABSENT
    request_id: Raw = ABSENT  # In both engines it becomes a stored response's id, which may be another's.
    # SGLang
    rid: Raw = ABSENT
    lora_path: Raw = ABSENT
    lora_id: Raw = ABSENT
    extra_key: Raw = ABSENT
    kv_hints: Raw = ABSENT
    session_params: Raw = ABSENT
    custom_params: Raw = ABSENT
    custom_logit_processor: Raw = ABSENT
    routing_key: Raw = ABSENT
    routed_dp_rank: Raw = ABSENT
    data_parallel_rank: Raw = ABSENT  # The older name.
    disagg_prefill_dp_rank: Raw = ABSENT
    bootstrap_host: Raw = ABSENT
    bootstrap_port: Raw = ABSENT
    bootstrap_room: Raw = ABSENT
    bootstrap_pair_key: Raw = ABSENT
    encoder_urls: Raw = ABSENT


STEERING_FIELDS = SteeringFields.__struct_fields__
_values_of = attrgetter(*STEERING_FIELDS)


def steering_in(fields: SteeringFields) -> list[str]:
    if not any(values := _values_of(fields)):
        return []
    return [name for name, value in zip(STEERING_FIELDS, values, strict=True) if not is_empty(value)]
