"""The older names of the Go EPP's metrics, which existing dashboards and autoscalers query."""

from dataclasses import dataclass

_MODELS = ("model_name", "target_model_name")
_RENAMED_LABELS = {"model_server_endpoint": "model_server_pod", "endpoint_name": "pod_name"}


@dataclass(frozen=True, slots=True)
class Alias:
    name: str
    kept_labels: tuple[str, ...] | None = None  # None: all. Series that differ only in the others are summed.

    def label_indexes(self, labels: tuple[str, ...]) -> dict[str, int]:
        """Each of the alias's labels, with the index of its value among the current metric's `labels`."""
        return {_RENAMED_LABELS.get(label, label): labels.index(label) for label in self.kept_labels or labels}


# By the current name, without `llm_d_epp_`.
ALIASES = {
    "request_total": Alias("inference_objective_request_total", (*_MODELS, "priority")),
    "request_error_total": Alias("inference_objective_request_error_total", (*_MODELS, "error_code")),
    "request_duration_seconds": Alias("inference_objective_request_duration_seconds", _MODELS),
    "request_size_bytes": Alias("inference_objective_request_sizes", _MODELS),
    "response_size_bytes": Alias("inference_objective_response_sizes", _MODELS),
    "request_input_tokens": Alias("inference_objective_input_tokens", _MODELS),
    "request_output_tokens": Alias("inference_objective_output_tokens", _MODELS),
    "request_cached_tokens": Alias("inference_objective_prompt_cached_tokens", _MODELS),
    "request_ntpot_seconds": Alias("inference_objective_normalized_time_per_output_token_seconds", _MODELS),
    "request_running": Alias("inference_objective_running_requests", ("model_name",)),
    "average_kv_cache_utilization": Alias("inference_pool_average_kv_cache_utilization"),
    "average_queue_size": Alias("inference_pool_average_queue_size"),
    "average_running_requests": Alias("inference_pool_average_running_requests"),
    "ready_endpoints": Alias("inference_pool_ready_pods"),
    "per_endpoint_queue_size": Alias("inference_pool_per_pod_queue_size"),
    **{
        name: Alias(f"inference_extension_{name}")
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


def alias_of(name: str) -> Alias | None:
    return ALIASES.get(name.removeprefix("llm_d_epp_"))
