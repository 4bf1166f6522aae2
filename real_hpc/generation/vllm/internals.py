"""Drives vLLM's own code, private parts included. It runs in the child, for one pinned version.

Most settings here replace a default that silently gives a wrong result. `tests/vllm` shows each case.
"""

import contextlib
import hashlib
import json
import os
import tempfile
import types
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from vllm import LLM
from vllm.distributed.aux_output_connector import worker as routes_worker
from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
from vllm.lora.request import LoRARequest, _TensorLoRARequest
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.utils import flashinfer

from real_hpc.backend.signed_store import SignedStore
from real_hpc.generation.vllm.kept_caches import KeptCaches
from real_hpc.generation.vllm.messages import Done, Drafts, Progress, Start, Step, Submission
from real_hpc.generation.vllm.routes import RouteCollector, route_settings

ADAPTER = ("policy", 1, "in memory")
"""The name, number and path by which vLLM knows our one adapter."""
QUANTIZATIONS = {"fp8": "fp8_per_tensor", "fp8_per_block": "fp8_per_block"}
"""vLLM's names for the methods that quantise weights as they arrive."""
NOT_QUANTIZED = ["*.gate", "*.in_proj_ba"]
"""Routers and a delta net's gates are small, and their rounding would change much."""


def _options(start: Start) -> dict[str, Any]:
    options = {
        "distributed_executor_backend": "external_launcher",  # every tp rank runs the same scheduler
        "tensor_parallel_size": start.tp,
        "dtype": start.dtype,
        "load_format": "dummy",  # only config.json is read
        "weight_transfer_config": {"backend": "inproc"},
        "skip_tokenizer_init": True,
        "generation_config": "vllm",  # this ignores a checkpoint's sampling defaults
        "logprobs_mode": "processed_logprobs",  # these come after the temperature
        "max_model_len": start.sequence_tokens,
        "max_num_seqs": start.rows,
        "max_num_batched_tokens": max(start.prefill_tokens, start.rows),
        "block_size": start.page_tokens,
        "enable_prefix_caching": True,
        "kv_cache_memory_bytes": start.cache_bytes,
        "gpu_memory_utilization": 0.01,  # this sizes nothing, but the share must be free at the start
        # Where nvcc is installed, this pass would compile FlashInfer's all-reduce for every GPU.
        "compilation_config": {"pass_config": {"fuse_allreduce_rms": False}},
        "enable_sleep_mode": start.device == "cuda",
    }
    if start.device == "cuda" and torch.cuda.device_count() < start.tp:
        options["disable_custom_all_reduce"] = True  # it would ask for GPUs that this task cannot see
    if "sliding_attention" in start.model_config.get("layer_types", ()):
        # The plan sizes the cache for every layer keeping every token. vLLM's padded groups may need more.
        options["disable_hybrid_kv_cache_manager"] = True
    if start.has_experts:
        options["enable_expert_parallel"] = True  # a rank then holds whole experts, as ours do
    if start.has_experts and start.device == "cuda":
        options["moe_backend"] = "triton"  # FlashInfer's may need nvcc or a download, and reorder the weights
    if start.reports_routes:
        options["aux_output_config"] = {"enable_return_routed_experts": True, "compact_layers": True}
    if start.is_recurrent:
        options["mamba_ssm_cache_dtype"] = "float32"  # the trainer never rounds the state
        options["gdn_prefill_backend"] = "triton"
    if start.lora_config:
        # Without the targets, vLLM would run its slower kernels for experts with adapters.
        targets = [module.rpartition(".")[2] for module in start.lora_config["target_modules"]]
        options |= {"enable_lora": True, "max_lora_rank": start.lora_rank, "lora_target_modules": targets}
    if start.quantization:
        options["quantization"] = QUANTIZATIONS[start.quantization]
        options["quantization_config"] = {"ignore": NOT_QUANTIZED}
    if start.cache_dtype:
        options["kv_cache_dtype"] = start.cache_dtype
    if start.drafts:
        options["speculative_config"] = _draft_options(start.drafts)
        options["sleep_preserve_parameter_names"] = ["draft.*"]  # no update would bring them back
        # A row takes its last token, its drafts, and one more place in a draft model's input.
        options["max_num_batched_tokens"] = max(start.prefill_tokens, start.rows * (start.drafts.tokens + 2))
    return options


def _draft_options(drafts: Drafts) -> dict[str, Any]:
    options: dict[str, Any] = {"method": drafts.method, "num_speculative_tokens": drafts.tokens}
    if not drafts.config:
        return options | {"prompt_lookup_min": 2, "prompt_lookup_max": 5}  # the longest match is taken
    # Left to itself, the drafter would get dummy weights as the actor does.
    folder = _config_folder(drafts.config, drafts.files)
    return options | {"model": folder, "draft_load_config": {"load_format": "auto"}}


def _keep_logits_whole(sampler: Any) -> None:
    """Our log-probabilities come before top-k and top-p, and vLLM's would be renormalised after them."""
    draw = sampler._sample_random

    def draw_from_copy(
        logits: Tensor,
        rows: Tensor,
        rows_on_host: Any,
        positions: Tensor,
        top_k: Any,
        top_p: Any,
        fused: bool,
    ) -> tuple[Tensor, Tensor]:
        copy = logits if top_k is None and top_p is None else logits.clone()
        return draw(copy, rows, rows_on_host, positions, top_k, top_p, fused)[0], logits

    sampler._sample_random = draw_from_copy


def _accept_equal_drafts(rejection_sampler: Any) -> None:
    """Samples every position as without drafts, and accepts the drafts that equal those samples.

    A draft is accepted with its probability, as under vLLM's own rule. But that rule draws other noise for
    a position that has a draft, so tokens would change whenever a response is preempted or goes on later.
    It would also report log-probabilities after top-k and top-p.
    """
    most_drafts = rejection_sampler.num_speculative_steps

    def verify(
        logits: Tensor,
        _draft_logits: None,
        inputs: Tensor,
        positions: Tensor,
        edges: Tensor,
        requests: Tensor,
        requests_on_host: Any,
        request_of_row: Tensor,
        place_of_row: Tensor,
        longest: Any,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """A request's rows lie between two `edges`. Their inputs are its last token and then its drafts."""
        tokens, whole_logits = rejection_sampler.sampler.sample(
            logits, request_of_row, requests, requests_on_host, positions, inputs, place_of_row, longest, True
        )
        rows = edges[:-1, None] + torch.arange(most_drafts + 1, device=edges.device)
        is_own = rows < edges[1:, None]
        rows = rows.clamp(max=len(tokens) - 1)
        sampled = tokens[rows]
        agrees = is_own[:, 1:] & (inputs[rows[:, 1:]] == sampled[:, :-1])
        return whole_logits, sampled, 1 + agrees.cumprod(1).sum(1, dtype=torch.int32)

    rejection_sampler._verify = verify


def _refuse_missing(names: list[str]) -> None:
    if names:
        raise RuntimeError(f"the update left out values of {', '.join(names[:4])}, or they are NaN")


def _unfinished_layers(model: torch.nn.Module) -> list[str]:
    """The layers that a quantising update has not filled. vLLM would take their missing values for zeros."""
    return [
        name
        for name, layer in model.named_modules()
        if get_layerwise_info(layer).can_load()
        and list(layer.parameters(recurse=False))
        and get_layerwise_info(layer).load_numel_total  # GLM's bias is loaded in place, where NaN shows
        and not isinstance(layer, VocabParallelEmbedding)  # no update fills its padding, or a tied head
    ]


def _parameters_with_nan(model: torch.nn.Module) -> list[str]:
    named = _wide_parameters(model)
    has_nan = torch.stack([parameter.max().isnan() for parameter in named.values()]).tolist()
    return [name for name, is_missing in zip(named, has_nan) if is_missing]


def _wide_parameters(model: torch.nn.Module) -> dict[str, Tensor]:
    """All parameters but the FP8 matrices, whose scales stand for them."""
    named = model.named_parameters()
    return {name: each for name, each in named if each.is_floating_point() and each.element_size() > 1}


def _store(start: Start) -> dist.Store:
    """Left to itself, vLLM would open a store on every interface. A file would need locks between nodes."""
    if start.tp == 1:
        return dist.HashStore()
    assert start.store is not None
    connection = dist.TCPStore(start.store.host, start.store.port, timeout=dist.default_pg_timeout)
    return SignedStore(connection, bytes.fromhex(start.store.key))


class Vllm:
    def __init__(self, start: Start) -> None:
        # This probe of NVIDIA's server ignores vLLM's switches for working offline.
        flashinfer.has_nvidia_artifactory = flashinfer.has_flashinfer_cubin
        # Across nodes, this queue would publish on a port of its own. Without it, vLLM broadcasts over gloo.
        MessageQueue.create_from_process_group = lambda *_, **__: None
        # Only the first tp rank would collect routes, but here every rank has a scheduler that expects them.
        routes_worker.get_tp_group = lambda: types.SimpleNamespace(is_first_rank=True)
        if start.device == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        self._store = _store(start)  # torch does not keep a store alive that is written in Python
        backend = "nccl" if start.device == "cuda" else "gloo"
        dist.init_process_group(backend, store=self._store, rank=int(os.environ["RANK"]), world_size=start.tp)
        # Only a layerwise update can quantise. A direct one needs no copies, and writes into our NaNs.
        os.environ["VLLM_RELOAD_MODE"] = "layerwise" if start.quantization else "direct"
        self._llm = LLM(_config_folder(start.model_config), **_options(start))
        self._llm.init_weight_transfer_engine({"init_info": {}})
        self._engine = self._llm.llm_engine
        [self._model] = self._llm.apply_model(lambda model: model)
        [runner] = self._llm.collective_rpc(lambda worker: worker.model_runner)
        _keep_logits_whole(runner.sampler)
        if start.drafts:
            _accept_equal_drafts(runner.rejection_sampler)
        core = self._engine.engine_core.engine_core
        self._kept = KeptCaches(core.scheduler, runner, start) if start.kept_tokens else None
        self._routes = RouteCollector(core, runner) if start.reports_routes else None
        self.device = next(self._model.parameters()).device
        self._lora_config = start.lora_config
        self._is_quantised = start.quantization is not None
        self._sleeping: set[str] = set()

    def sleep(self) -> None:
        if "weights" in self._sleeping:
            return
        if self._routes:
            self._routes.await_running_steps()
        self._wake("kv_cache")  # vLLM's allocator must not be put to sleep twice
        # Level 2 discards the weights, and level 1 keeps a frozen base on the host. The default mode would
        # drop the running responses and report nothing.
        self._llm.sleep(level=1 if self._lora_config else 2, mode="keep")
        self._sleeping = {"weights", "kv_cache"}

    def _wake(self, part: str) -> None:
        if part in self._sleeping:
            self._llm.wake_up([part])
            self._sleeping.remove(part)

    def load_weights(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """vLLM's own check misses the first update, and a part of a fused matrix. NaN shows both."""
        self._wake("weights")
        for parameter in _wide_parameters(self._model).values():
            parameter.data.fill_(torch.nan)
        self._llm.start_weight_update()
        self._llm.update_weights({"update_info": {"weights": tensors}})
        if self._is_quantised:
            _refuse_missing(_unfinished_layers(self._model))
            self._llm.finish_weight_update()  # until now, the model holds stand-ins for some parameters
            _refuse_missing(_parameters_with_nan(self._model))
        else:
            _refuse_missing(_parameters_with_nan(self._model))
            self._llm.finish_weight_update()
        self._forget_cache()

    def load_adapter(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """vLLM scales B in place, which is safe because these tensors are the child's own."""
        self._wake("weights")
        request = _TensorLoRARequest(*ADAPTER, _lora_tensors=dict(tensors), _peft_config=self._lora_config)
        self._llm.collective_rpc("remove_lora", args=(request.lora_int_id,))
        self._llm.collective_rpc("add_lora", args=(request,))
        self._forget_cache()

    def _forget_cache(self) -> None:
        """The prefix cache would outlive the weights that filled it."""
        if self._routes:
            self._routes.await_running_steps()
        if not self._engine.reset_prefix_cache(reset_running_requests=True):
            raise RuntimeError("the earlier weights' cache is still in use")

    def step(self, order: Step) -> Done:
        for number in order.aborted:
            # vLLM would free several in an order that differs between tp ranks, as would later evictions.
            self._engine.abort_request([str(number)])
            if self._routes:
                self._routes.forget(number)
        if self._kept:
            for name, most_tokens in order.trimmed:
                self._kept.trim(name, most_tokens)
        if not order.most_steps:
            return Done()
        if "weights" in self._sleeping:
            raise RuntimeError("the engine is asleep, and needs its weights before it can step")
        self._wake("kv_cache")  # until now, the rank may have needed the room for its own weights
        for submission in order.submitted:
            self._add(submission)
        progress: dict[str, Progress] = {}
        for _ in range(order.most_steps):
            if not self._engine.has_unfinished_requests():
                break
            for output in self._engine.step():
                [new] = output.outputs
                if new.finish_reason not in (None, "stop", "length"):
                    raise RuntimeError(f"vLLM ended a response with the reason {new.finish_reason!r}")
                own = progress.setdefault(output.request_id, Progress(int(output.request_id), [], [], []))
                own.step_starts.append(len(own.tokens))
                own.tokens += new.token_ids
                own.logprobs += [entry[token].logprob for entry, token in zip(new.logprobs, new.token_ids)]
        return Done(list(progress.values()), self._routes.take() if self._routes else {})

    def _add(self, submission: Submission) -> None:
        settings = SamplingParams(
            n=1,  # with more, vLLM would add each response's index to the seed
            seed=submission.seed,
            max_tokens=submission.max_tokens,
            temperature=submission.temperature,
            top_k=submission.top_k,
            top_p=submission.top_p,
            ignore_eos=True,
            stop_token_ids=list(submission.stop_tokens),
            logprobs=0,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
            **route_settings(submission),
        )
        adapter = LoRARequest(*ADAPTER) if self._lora_config and submission.with_adapters else None
        prompt = {"type": "token", "prompt_token_ids": submission.tokens}
        request_id = self._engine.add_request(str(submission.number), prompt, settings, lora_request=adapter)
        if self._kept:
            self._kept.begin(request_id, submission)


def _config_folder(config: dict[str, Any], weight_files: Sequence[str] = ()) -> str:
    """vLLM reads a config only from a folder. Equal configs share a folder, so that caches are reused."""
    text = json.dumps(config, sort_keys=True)
    folder = Path.home() / "models" / hashlib.sha256("".join([text, *weight_files]).encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    for path in map(Path, weight_files):
        with contextlib.suppress(FileExistsError):
            (folder / path.name).symlink_to(path)
    with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:
        file.write(text)
    os.replace(file.name, folder / "config.json")
    return str(folder)
