"""The older names of the Go EPP's metrics, which existing dashboards and autoscalers query."""

_MODELS = ("model_name", "target_model_name")
_RENAMED_LABELS = {"model_server_endpoint": "model_server_pod", "endpoint_name": "pod_name"}

# The name after `llm_d_epp_`: its older name, and which labels that keeps (None: all).
ALIASES: dict[str, tuple[str, tuple[str, ...] | None]] = {
    "request_total": ("inference_objective_request_total", (*_MODELS, "priority")),
    "request_error_total": ("inference_objective_request_error_total", (*_MODELS, "error_code")),
    "request_duration_seconds": ("inference_objective_request_duration_seconds", _MODELS),
    "request_size_bytes": ("inference_objective_request_sizes", _MODELS),
    "response_size_bytes": ("inference_objective_response_sizes", _MODELS),
    "request_input_tokens": ("inference_objective_input_tokens", _MODELS),
    "request_output_tokens": ("inference_objective_output_tokens", _MODELS),
    "request_cached_tokens": ("inference_objective_prompt_cached_tokens", _MODELS),
    "request_ntpot_seconds": ("inference_objective_normalized_time_per_output_token_seconds", _MODELS),
    "request_running": ("inference_objective_running_requests", ("model_name",)),
    "average_kv_cache_utilization": ("inference_pool_average_kv_cache_utilization", None),
    "average_queue_size": ("inference_pool_average_queue_size", None),
    "average_running_requests": ("inference_pool_average_running_requests", None),
    "ready_endpoints": ("inference_pool_ready_pods", None),
    "per_endpoint_queue_size": ("inference_pool_per_pod_queue_size", None),
    **{
        name: (f"inference_extension_{name}", None)
        for name in (
            "flow_control_queue_size",
            "flow_control_queue_bytes",
            "flow_control_request_queue_duration_seconds",
            "flow_control_pool_saturation",
            "scheduler_e2e_duration_seconds",
            "scheduler_attempts_total",
            "prefix_indexer_size",
            "prefix_indexer_hit_ratio",
            "prefix_indexer_hit_bytes",
            "model_rewrite_decisions_total",
            "info",
        )
    },
}


def older_name(name: str, labels: tuple[str, ...]) -> tuple[str, dict[str, int]] | None:
    """Also gives the older labels, each with its place among the new ones."""
    if not (alias := ALIASES.get(name.removeprefix("llm_d_epp_"))):
        return None
    older, kept = alias
    return older, {_RENAMED_LABELS.get(label, label): labels.index(label) for label in kept or labels}
