"""The class that vLLM is given as its `--distributed-executor-backend`. It is imported only in vLLM's environment."""

import time
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import msgspec
import torch
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import FullAttentionSpec
from vllm.v1.outputs import ModelRunnerOutput

from loadtest.timed_vllm.forward_pass import Chunk, ExecutorConfig, Pace, sampled, step_s


class TimedExecutor(Executor):  # type: ignore[misc]
    def _init_executor(self) -> None:
        self._config = msgspec.convert(self.vllm_config.additional_config, ExecutorConfig)
        self._profile = self._config.profile
        self._pace = Pace(time.monotonic, time.sleep)
        self._requests: dict[str, NewRequestData] = {}
        tokenizer = cached_tokenizer_from_config(self.model_config)
        self._word_ids = tokenizer.encode(self._config.reply_words, add_special_tokens=False)
        self._end_id = tokenizer.eos_token_id

    def collective_rpc(self, method: str, *_args: Any, **_kwargs: Any) -> list[Any]:
        """Answers for the worker. vLLM sizes its cache by dividing the free memory by the size of a block."""
        if method == "compile_or_warm_up_model":
            return []
        block_size = self.cache_config.block_size
        layer = FullAttentionSpec(block_size=block_size, num_kv_heads=1, head_size=8, dtype=torch.bfloat16)
        answers = {
            "get_kv_cache_spec": {"layer": layer},
            "get_supported_kv_cache_layouts": ["LBNHC"],
            "get_supported_tasks": ("generate",),
            "determine_available_memory": self._profile.kv_cache_tokens // block_size * layer.page_size_bytes,
        }
        return [answers.get(method)]

    def check_health(self) -> None:
        pass

    def execute_model(self, step: SchedulerOutput, non_block: bool = False) -> Any:
        for request_id in step.finished_req_ids:
            self._requests.pop(request_id, None)
        chunks = self._chunks(step)
        if chunks:
            was_idle = not step.scheduled_cached_reqs.req_ids
            if lost_s := self._pace.run_step(step_s(self._profile, chunks.values()), was_idle):
                with Path(self._config.lost_time_file).open("a") as file:
                    print(lost_s, file=file)
        output = ModelRunnerOutput(
            req_ids=list(chunks),
            req_id_to_index={request_id: index for index, request_id in enumerate(chunks)},
            sampled_token_ids=[sampled(chunk, self._word_ids, self._end_id) for chunk in chunks.values()],
        )
        if not non_block:
            return output
        future: Future[Any] = Future()
        future.set_result(output)
        return future

    def _chunks(self, step: SchedulerOutput) -> dict[str, Chunk]:
        """vLLM describes a request in full only in its first step."""
        chunks = {}
        for new in step.scheduled_new_reqs:
            self._requests[new.req_id] = new
            chunks[new.req_id] = self._chunk(step, new.req_id, new.num_computed_tokens, generated_tokens=0)
        known = step.scheduled_cached_reqs
        for index, request_id in enumerate(known.req_ids):
            computed_tokens = known.num_computed_tokens[index]
            chunks[request_id] = self._chunk(step, request_id, computed_tokens, known.num_output_tokens[index])
        return chunks

    def _chunk(self, step: SchedulerOutput, request_id: str, computed_tokens: int, generated_tokens: int) -> Chunk:
        request = self._requests[request_id]
        prompt_tokens = len(request.prompt_token_ids)
        asked = request.sampling_params
        # Where a request sets no limit, vLLM puts in the rest of the context window.
        is_unlimited = prompt_tokens + asked.max_tokens >= self.model_config.max_model_len
        stop_at = asked.min_tokens or (self._config.default_output_tokens if is_unlimited else None)
        return Chunk(
            prompt_tokens=prompt_tokens,
            generated_tokens=generated_tokens,
            computed_tokens=computed_tokens,
            scheduled_tokens=step.num_scheduled_tokens[request_id],
            stop_at=None if asked.ignore_eos else stop_at,
        )
