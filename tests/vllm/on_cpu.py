"""Runs a program with vLLM's CUDA wheel working on a CPU: `python on_cpu.py PROGRAM ARGUMENT...`.

vLLM's real scheduler, model runner, weight loaders and sampler run. Triton is interpreted, and the few
compiled operators are replaced by plain torch. So this tests none of its GPU kernels.
With `--forks SOCKET` in place of a program, it imports vLLM once and serves `forking.py`.
"""

import dataclasses
import gc
import importlib
import os
import runpy
import sys
import types

import cpu_blocks
import forking
import numpy_kernels
import torch
import torch.nn.functional as F
import triton.language as tl
from triton.runtime import interpreter


def speed_up_the_interpreter():
    """It would patch the whole language again at every call, and check every sum for overflow."""
    interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter._patch_lang = lambda kernel: interpreter._LangPatchScope()
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    numpy_kernels.install()


def to_fp8(values, scale):
    return (values / scale).clamp(-448, 448).to(torch.float8_e4m3fn)


def store(key, value, key_cache, value_cache, slots, *_, **options):
    if key_cache.dtype == torch.uint8:
        key = to_fp8(key, options["k_scale"]).view(torch.uint8)
        value = to_fp8(value, options["v_scale"]).view(torch.uint8)
    rows = (slots >= 0).nonzero()[:, 0]
    pages, places = slots[rows] // key_cache.shape[2], slots[rows] % key_cache.shape[2]
    key_cache[pages, :, places] = key[rows]
    value_cache[pages, :, places] = value[rows]


def attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **options):
    edges, page_tokens = query_start_loc.tolist(), key_cache.shape[2]
    for first, end, length, pages in zip(edges, edges[1:], seq_lens.tolist(), block_table.long()):
        at = torch.arange(length)
        slots = pages[at // page_tokens], slice(None), at % page_tokens
        distance = at[length - (end - first) :, None] - at
        is_seen = distance >= 0
        if options["sliding_window"] > 0:
            is_seen &= distance < options["sliding_window"]
        q, k, v = (each.transpose(0, 1) for each in (query[first:end], key_cache[slots], value_cache[slots]))
        if key_cache.dtype == torch.uint8:
            k = k.view(torch.float8_e4m3fn).to(q.dtype) * options["k_scale"]
            v = v.view(torch.float8_e4m3fn).to(q.dtype) * options["v_scale"]
        result = F.scaled_dot_product_attention(q, k, v, is_seen, scale=scale, enable_gqa=True)
        output[first:end] = result.transpose(0, 1)


def replace_compiled_operators():
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.gelu_new = torch.ops._C.gelu_fast = torch.ops._C.gelu_quick = None  # named, but not called
    import vllm.v1.worker.cpu.shm  # noqa: F401 (it must come before the layers)
    from vllm.v1.attention.backends import cpu_attn
    from vllm.v1.sample.ops import topk_topp_sampler

    cpu_attn.ops.cpu_attn_reshape_and_cache = store
    cpu_attn.ops.cpu_attention_with_kv_cache = attend
    cpu_attn.ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    cpu_attn.CPUAttentionBackend.get_supported_head_sizes = classmethod(lambda _: [])  # any size
    topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch


class Fp8Matmul:
    """Stands for the FP8 kernels. It uses the weights that vLLM has quantised, and rounds no input."""

    def process_weights_after_loading(self, layer):
        pass

    def apply_weights(self, layer, x, bias):
        weight = layer.weight.float()
        if layer.weight_block_size:
            scales = layer.weight_scale_inv.repeat_interleave(128, 0).repeat_interleave(128, 1)
            weight = weight * scales[: weight.shape[0], : weight.shape[1]]
        else:
            weight = weight.T * layer.weight_scale
        return F.linear(x, weight.to(x.dtype), bias)


def emulate_fp8():
    from vllm.model_executor.layers.quantization.online import fp8
    from vllm.v1.attention.backends import cpu_attn

    fp8.init_fp8_linear_kernel = lambda **_: Fp8Matmul()
    fp8.ops.scaled_fp8_quant = lambda weight, scale: (to_fp8(weight, scale), scale)
    cpu_attn.CPUAttentionBackend.supports_kv_cache_dtype = classmethod(lambda *_: True)
    cpu_attn._get_attn_isa = lambda *_, **__: "vec"


def behave_as_on_a_gpu():
    """A step's tokens come one step late, and sleep loses what a GPU would unmap."""
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.worker.cpu_worker import CPUWorker

    def configure(config, check=CpuPlatform.check_and_update_config):
        check(config)
        config.scheduler_config.async_scheduling = True

    def sleep(worker, level=1):
        model = worker.get_model()
        discarded = worker._discardable_parameters(model) if level == 2 else ()
        parameters = worker._get_sleep_parameters(model).values()
        lost = [each for each in parameters if each.untyped_storage().data_ptr() in discarded]
        for tensor in [*worker.model_runner.kv_caches, *lost]:
            tensor.data.fill_(7)

    CpuPlatform.check_and_update_config = staticmethod(configure)
    CPUWorker.sleep = sleep


def start_without_compiling():
    from vllm import LLM
    from vllm.model_executor.models import registry

    start = LLM.__init__
    options = {"enforce_eager": True, "kernel_config": {"enable_jit_warmup": False}}

    def start_eagerly(llm, *arguments, **given):
        compilation = given.get("compilation_config", {}) | {"custom_ops": ["none"]}
        start(llm, *arguments, **given | options | {"compilation_config": compilation})

    LLM.__init__ = start_eagerly
    registry._run_in_subprocess = lambda work: work()  # that would import vLLM a second time


def preload():
    """What every start would import or build."""
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    models = [f"model_executor.models.{name}" for name in ("transformers", "qwen3", "mistral", "gpt2")]
    for module in (*models, "v1.engine.core", "v1.worker.cpu.model_runner", "entrypoints.common.cli_args"):
        importlib.import_module(f"vllm.{module}")
    for module in ("compressed_tensors", "transformers.models.llama.modeling_llama"):
        importlib.import_module(module)
    get_checkpoint_conversion_mapping("llama")


def run(arguments):
    if planted := os.environ.get("PLANTED_IN_VLLM"):
        runpy.run_path(planted)
    gc.freeze()
    gc.enable()
    sys.argv = arguments
    runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    del sys.path[0]
    gc.disable()  # the imports make millions of objects, and little garbage
    speed_up_the_interpreter()
    replace_compiled_operators()
    cpu_blocks.replace_experts()
    cpu_blocks.replace_delta_net()
    emulate_fp8()
    behave_as_on_a_gpu()
    start_without_compiling()
    if sys.argv[1] == "--forks":
        preload()
        forking.serve(sys.argv[2], run)
    else:
        run(sys.argv[1:])
