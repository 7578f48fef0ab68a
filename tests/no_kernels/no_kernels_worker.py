import time

import numpy as np
import torch
from vllm.v1 import kv_cache_interface
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

TOKEN = 1000
WINDOW = 64
# A step that serves this prompt takes as long as a model's would, so that tests can form a queue.
SLOW_PROMPT, SLOW_SECONDS = [99], 0.2


def _logprobs(requests):
    """For beam search: the sampled token, then the 20 likeliest, which start with it."""
    ranks = np.tile([0, *range(20)], (requests, 1))
    return LogprobsLists(TOKEN + ranks, -1.0 - ranks, np.ones(requests, dtype=int))


class NoKernelsWorker(WorkerBase):
    """Has a full and a sliding-window layer. Samples `TOKEN`, unless a grammar applies."""

    def _shape(self):
        block_size = self.vllm_config.cache_config.block_size
        return {"block_size": block_size, "num_kv_heads": 1, "head_size": 8, "dtype": torch.float16}

    def get_kv_cache_spec(self):
        return {
            "layers.0": kv_cache_interface.FullAttentionSpec(**self._shape()),
            "layers.1": kv_cache_interface.SlidingWindowSpec(
                **self._shape(), sliding_window=WINDOW
            ),
        }

    def get_kv_cache_layer_configs(self):
        from vllm.v1.core import single_type_kv_cache_manager as managers

        spec = kv_cache_interface.AttentionSpec(**self._shape())
        return {
            "layers.0": managers.FullAttentionManager.layer_config(spec),
            "layers.1": managers.SlidingWindowManager.layer_config(spec, sliding_window=WINDOW),
        }

    def get_supported_kv_cache_layouts(self):
        return ["LBHNC"]

    def extensible_kv_cache_unsupported_reason(self):
        return "there is no cache"

    def determine_available_memory(self):
        return 2**23

    def get_supported_tasks(self):
        return ("generate",)

    def compile_or_warm_up_model(self):
        return CompilationTimes(0.0, 0.0)

    def init_device(self):
        self._prompts = {}
        self._want_logprobs = set()

    def execute_model(self, step):
        for name in step.finished_req_ids:
            self._prompts.pop(name, None)
            self._want_logprobs.discard(name)
        new = step.scheduled_new_reqs
        self._prompts |= {request.req_id: request.prompt_token_ids for request in new}
        self._want_logprobs |= {each.req_id for each in new if each.sampling_params.logprobs}
        running = step.scheduled_cached_reqs
        computed = {request.req_id: request.num_computed_tokens for request in new}
        computed |= dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
        ids = list(step.num_scheduled_tokens)
        if any(self._prompts[name] == SLOW_PROMPT for name in ids):
            time.sleep(SLOW_SECONDS)
        order = {"req_ids": ids}
        if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:
            order["req_id_to_index"] = {name: index for index, name in enumerate(ids)}
        self._output = ModelRunnerOutput(
            **order,
            logprobs=_logprobs(len(ids)) if self._want_logprobs.intersection(ids) else None,
            sampled_token_ids=[
                [TOKEN] * (computed[name] + tokens >= len(self._prompts[name]))
                for name, tokens in step.num_scheduled_tokens.items()
            ],
        )
        return None if ids else self._output

    def sample_tokens(self, grammar_output):
        if grammar_output:
            names, masks = (
                grammar_output.structured_output_request_ids,
                grammar_output.grammar_bitmask,
            )
            for name, mask in zip(names, masks, strict=True):
                allowed = np.unpackbits(mask.view(np.uint8), bitorder="little")
                sampled = self._output.sampled_token_ids[self._output.req_ids.index(name)]
                sampled[:] = [int(allowed.argmax())] * len(sampled)
        return self._output

    def _nothing(self, *args, **kwargs):
        pass

    load_model = initialize_from_config = synchronize_device = _nothing
    reset_encoder_cache = take_draft_token_ids = get_kv_connector_handshake_metadata = _nothing


class WindowOnlyWorker(NoKernelsWorker):
    def get_kv_cache_spec(self):
        return {"layers.1": super().get_kv_cache_spec()["layers.1"]}

    def get_kv_cache_layer_configs(self):
        return {"layers.1": super().get_kv_cache_layer_configs()["layers.1"]}
