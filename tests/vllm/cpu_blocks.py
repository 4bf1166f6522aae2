"""Plain torch in place of vLLM's compiled kernels for experts and for the delta net. `on_cpu.py` uses it."""

import torch
import torch.nn.functional as F


def dequantised(weight, scales):
    """An expert's matrix has one scale, or one for each block."""
    if scales is None:
        return weight
    if scales.dim() == 1:
        return weight.float() * scales[:, None, None]
    return weight.float() * scales.repeat_interleave(128, 1).repeat_interleave(128, 2)


def apply_experts(self, output, hidden_states, w1, w2, topk_weights, topk_ids, expert_map, **_):
    """As on a GPU, a rank adds up its own experts only. vLLM's kernel for CPUs ignores `expert_map`."""
    first = dequantised(w1, self.w1_scale).to(output.dtype)
    second = dequantised(w2, self.w2_scale).to(output.dtype)
    own_ids = topk_ids if expert_map is None else expert_map[topk_ids.long()]
    total = torch.zeros_like(hidden_states)
    for expert in own_ids[own_ids >= 0].unique():
        gate, up = F.linear(hidden_states, first[expert]).chunk(2, 1)
        weights = (topk_weights * (own_ids == expert)).sum(1, keepdim=True)
        total += F.linear(F.silu(gate) * up, second[expert]) * weights
    output.copy_(total)


def replace_experts():
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe
    from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
    from vllm.model_executor.layers.quantization.online import fp8

    experts = cpu_moe.CPUUnquantizedExperts
    experts.apply = apply_experts
    experts.process_weights_after_loading = lambda *_: None
    experts._supports_grouped_gemm = classmethod(lambda *_: (True, None))  # any size
    fp8.select_fp8_moe_backend = lambda **_: (Fp8MoeBackend.TRITON, experts)


def delta_rule(layer, inputs, betas, steps, recent, state):
    """Runs one response's new tokens, and updates its convolution's `recent` inputs and its `state`."""
    inputs = torch.cat([recent, inputs.T], 1)
    recent.copy_(inputs[:, -recent.shape[1] :])
    convolved = F.silu(F.conv1d(inputs, layer.conv1d.weight, groups=len(inputs)))
    q, k, v = (each[0].float() for each in layer.rearrange_mixed_qkv(convolved.T.contiguous()))
    q, k = (each * (each.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for each in (q, k))
    q, k = (each.repeat_interleave(v.shape[1] // each.shape[1], 1) for each in (q, k))
    decays = (-layer.A_log.exp() * F.softplus(steps.float() + layer.dt_bias)).exp()
    outputs = []
    for query, key, value, decay, beta in zip(q, k, v, decays, betas.float().sigmoid()):
        state *= decay[:, None, None]
        error = value - (state @ key[..., None])[..., 0]
        state += (error * beta[:, None])[..., None] * key[:, None]
        outputs.append((state @ query[..., None])[..., 0])
    return torch.stack(outputs) * q.shape[-1] ** -0.5


def replace_delta_net():
    from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention

    def core(mixed_qkv, b, a, core_attn_out, layer_name):
        context = gdn_attention.get_forward_context()
        if context.attn_metadata is None:
            return
        layer = context.no_compile_layers[gdn_attention._resolve_layer_name(layer_name)]
        batch = context.attn_metadata[layer.prefix]
        edges = batch.non_spec_query_start_loc.tolist()
        for row, own in enumerate(map(slice, edges, edges[1:])):
            recent, state = (each[batch.non_spec_state_indices_tensor[row]] for each in layer.kv_cache)
            if row >= batch.num_decodes and not batch.has_initial_state[row]:
                recent.zero_()
                state.zero_()
            recent = recent if gdn_attention.is_conv_state_dim_first() else recent.T
            core_attn_out[own] = delta_rule(layer, mixed_qkv[own], b[own], a[own], recent, state)

    tensors = dict.fromkeys(("mixed_qkv", "b", "a", "core_attn_out"), torch.Tensor)
    core.__annotations__ = tensors | {"layer_name": gdn_attention.LayerNameType, "return": None}
    gdn_attention.cpu_gdn_attention_core = core
    # `core` saves no state from within a prefill, so the scheduler must end a chunk there.
    QwenGatedDeltaNetAttention.get_cache_checkpoint_alignment = lambda _: None
