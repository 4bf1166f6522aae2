"""Small drafters for the models of `tests/support/models.py`."""

import json

import torch
from safetensors.torch import save_file

from tests.support.models import VOCAB

HIDDEN = 32
LAYER = {
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32,
}
LAYER_TENSORS = {
    "self_attn.q_proj": (HIDDEN, 2 * HIDDEN),
    "self_attn.k_proj": (16, 2 * HIDDEN),
    "self_attn.v_proj": (16, 2 * HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "mlp.gate_proj": (48, HIDDEN),
    "mlp.up_proj": (48, HIDDEN),
    "mlp.down_proj": (HIDDEN, 48),
    **dict.fromkeys(("input_layernorm", "hidden_norm", "post_attention_layernorm"), (HIDDEN,)),
}


def save_eagle(folder, *, draft_vocab=40, as_speculators=False, without=(), **changes):
    """An EAGLE-3 head as its authors publish it, pickled, or as the speculators library does."""
    layer = "layers.0" if as_speculators else "midlayer"
    sizes = {f"{layer}.{name}.weight": size for name, size in LAYER_TENSORS.items()}
    sizes |= {"fc.weight": (HIDDEN, 3 * HIDDEN), "norm.weight": (HIDDEN,)}
    sizes["lm_head.weight"] = (draft_vocab, HIDDEN)
    generator = torch.Generator().manual_seed(0)
    tensors = {
        name: torch.randn(size, generator=generator) * 0.15 + (len(size) == 1) for name, size in sizes.items()
    }
    if draft_vocab != VOCAB:
        tensors |= {"d2t": torch.full((draft_vocab,), 3), "t2d": torch.ones(VOCAB, dtype=torch.bool)}
    tensors = {name: tensor for name, tensor in tensors.items() if name not in without}
    folder.mkdir()
    config = {"draft_vocab_size": draft_vocab, "eagle_aux_hidden_state_layer_ids": [1, 2, 4]}
    if as_speculators:
        config |= {"speculators_model_type": "eagle3", "transformer_layer_config": LAYER}
        config |= {"architectures": ["Eagle3Speculator"], "auto_map": {"": "eagle3.Eagle3SpeculatorConfig"}}
        save_file(tensors, folder / "model.safetensors")
    else:
        config |= LAYER | {"architectures": ["LlamaForCausalLM"]}
        torch.save(tensors, folder / "pytorch_model.bin")
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder
