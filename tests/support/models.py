"""Small random checkpoints, written by Transformers, and our shards of them."""

import copy
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from real_hpc.core.files import read_json
from real_hpc.models import families
from real_hpc.models.blocks.layer import Lora
from real_hpc.models.families import shape_from_config
from real_hpc.models.stage import Stage
from real_hpc.models.weights import StoredWeights
from real_hpc.parallel.groups import GroupFactory
from real_hpc.training.pipeline import Pipeline

VOCAB, EOS = 67, 2  # 67 divides by no tp
# Several stop tokens, so that responses end at many different lengths.
STOP_TOKENS = [EOS, 11, 23, 37, 41, 59]
TEMPLATE = (
    "{% for m in messages %}w3 {{ m.content }} {% if m.role == 'assistant' %}</s> {% endif %}{% endfor %}"
    "{% if add_generation_prompt %}w3 {% endif %}"
)
_DECODER = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 5,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 128,
    "bos_token_id": 1,
    "eos_token_id": EOS,
}
_CONTEXT = {"original_max_position_embeddings": 32, "factor": 4.0, "rope_theta": 500.0}
_GEMMA = _DECODER | {
    "head_dim": 16,
    "query_pre_attn_scalar": 11,
    "sliding_window": 5,
    "sliding_window_pattern": 3,
    "rope_local_base_freq": 50.0,
}
_TOWER = {"hidden_size": 6, "intermediate_size": 5, "num_hidden_layers": 1, "num_attention_heads": 2}
CONFIGS = {
    "llama": ("llama", _DECODER | {"tie_word_embeddings": True}),
    "llama2": (
        "llama",
        _DECODER
        | {
            "num_key_value_heads": 8,
            "attention_bias": True,
            "mlp_bias": True,
            "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4},
        },
    ),
    "llama3": (
        "llama",
        _DECODER
        | {
            "head_dim": 16,
            "rope_parameters": {
                "rope_type": "llama3",
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                **_CONTEXT,
            },
        },
    ),
    "mistral": ("mistral", _DECODER | {"sliding_window": 5}),
    "qwen2": (
        "qwen2",
        _DECODER
        | {
            "use_sliding_window": True,
            "sliding_window": 4,
            "max_window_layers": 2,
            "tie_word_embeddings": True,
        },
    ),
    "qwen3": ("qwen3", _DECODER | {"head_dim": 16, "rope_parameters": {"rope_type": "yarn", **_CONTEXT}}),
    "gpt2": (
        "gpt2",
        {
            "vocab_size": VOCAB,
            "n_embd": 32,
            "n_layer": 5,
            "n_head": 4,
            "n_positions": 128,
            "bos_token_id": 1,
            "eos_token_id": EOS,
        },
    ),
    "smollm3": ("smollm3", _DECODER | {"no_rope_layer_interval": 2, "pad_token_id": None}),
    "olmo3": (
        "olmo3",
        _DECODER
        | {
            "sliding_window": 5,
            "rope_parameters": {
                "full_attention": {"rope_type": "yarn", "attention_factor": 1.2, **_CONTEXT},
                "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
            },
        },
    ),
    "gemma3_text": ("gemma3_text", _GEMMA),
    "gemma3": (
        "gemma3",
        {
            "text_config": _GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
            "vision_config": _TOWER | {"image_size": 4, "patch_size": 2, "vision_use_head": False},
            "mm_tokens_per_image": 4,
        },
    ),
}
_EXPERTS = _DECODER | {"num_hidden_layers": 3, "num_key_value_heads": 2, "num_experts_per_tok": 3}
EXPERT_CONFIGS = {
    "qwen3_moe": (
        "qwen3_moe",
        _EXPERTS | {"num_experts": 8, "moe_intermediate_size": 16, "mlp_only_layers": [1], "head_dim": 8},
    ),
    "mixtral": (
        "mixtral",
        _EXPERTS | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5},
    ),
    "granitemoe": (
        "granitemoe",
        _EXPERTS
        | {
            "num_local_experts": 32,  # some get no token
            "intermediate_size": 8,
            "embedding_multiplier": 3.0,
            "attention_multiplier": 0.3,
            "residual_multiplier": 0.6,
            "logits_scaling": 2.0,
            "tie_word_embeddings": True,
        },
    ),
    "glm4_moe": (
        "glm4_moe",
        _EXPERTS
        | {
            "n_routed_experts": 12,
            "moe_intermediate_size": 8,
            "n_shared_experts": 2,
            "n_group": 3,
            "topk_group": 2,
            "routed_scaling_factor": 2.5,
            "head_dim": 16,
            "num_key_value_heads": 1,
            "attention_bias": True,
            "use_qk_norm": True,
        },
    ),
}
NEW_CONFIGS = {
    "phi3": ("phi3", _DECODER | {"sliding_window": 6, "pad_token_id": None}),
    "ministral": (
        "ministral",
        _DECODER
        | {"head_dim": 4, "sliding_window": 6, "layer_types": ["full_attention", *["sliding_attention"] * 4]},
    ),
}
"""Families that the package lacks. `add_new_families` gives it one file for each."""


_QWEN3_5 = _DECODER | {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 4,
    "full_attention_interval": 3,
    # A tiny head's output can be near zero. The usual eps would let its norm amplify rounding a thousandfold.
    "rms_norm_eps": 1e-3,
    "rope_parameters": {"rope_theta": 500.0, "mrope_section": [1, 1, 0], "mrope_interleaved": True},
}
_QWEN3_5_MOE = _QWEN3_5 | {"num_experts": 8, "num_experts_per_tok": 3}
_QWEN3_5_MOE |= {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 24}
_QWEN3_5_TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 6, "num_heads": 2, "patch_size": 2}
_QWEN3_5_TOWER |= {"out_hidden_size": 32, "num_position_embeddings": 4}
RECURRENT_CONFIGS = {
    "qwen3_5_text": ("qwen3_5_text", _QWEN3_5 | {"tie_word_embeddings": True}),
    "qwen3_5": ("qwen3_5", {"text_config": _QWEN3_5, "vision_config": _QWEN3_5_TOWER}),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", _QWEN3_5_MOE),
    "qwen3_5_moe": ("qwen3_5_moe", {"text_config": _QWEN3_5_MOE, "vision_config": _QWEN3_5_TOWER}),
}
"""Families that the built-in engine cannot serve."""


def add_new_families():
    folder = Path(__file__).parents[1] / "models/new_families"
    return patch.object(families, "__path__", [*families.__path__, str(folder)])


def word_tokenizer(order=None):
    """The word `wN` is token N, unless `order` permutes the ids."""
    words = ["<pad>", "<s>", "</s>", *(f"w{number}" for number in range(3, VOCAB))]
    tokenizer = Tokenizer(models.WordLevel(dict(zip(words, order or range(VOCAB))), unk_token="w3"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.WhitespaceSplit(), decoders.Replace("w", " w")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="</s>", chat_template=TEMPLATE
    )


def _auto_class(config, score):
    if score:
        return transformers.AutoModelForSequenceClassification
    # Of Qwen3.5's wrappers, the class for language models would give only the text model.
    is_wrapper = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if is_wrapper else transformers.AutoModelForCausalLM


def save_model(folder, name="llama", *, score=False, seed=0, shard_size="1GB", fused=False, **changes):
    family, settings = copy.deepcopy((CONFIGS | EXPERT_CONFIGS | NEW_CONFIGS | RECURRENT_CONFIGS)[name])
    config = transformers.AutoConfig.for_model(
        family, **settings | changes | ({"num_labels": 1} if score else {})
    )
    model = _auto_class(config, score).from_config(config)
    generator = torch.Generator().manual_seed(seed)
    for key, parameter in model.named_parameters():
        is_zero_centered = family.startswith(("gemma", "qwen3_5")) and "linear_attn" not in key
        is_scale = parameter.dim() == 1 and key.endswith("weight") and not is_zero_centered
        parameter.data = torch.randn(parameter.shape, generator=generator) * 0.15 + is_scale
        if key.endswith("A_log"):  # Some heads forget at once, and others remember for hundreds of tokens.
            parameter.data = torch.linspace(-6, 3, len(parameter))
    for key, buffer in model.named_buffers():
        if key.endswith("correction_bias"):
            buffer.copy_(torch.randn(buffer.shape, generator=generator) * 0.15 + 5)
    if not score:
        model.generation_config.eos_token_id = STOP_TOKENS
    model.save_pretrained(folder, max_shard_size=shard_size, save_original_format=not fused)
    word_tokenizer().save_pretrained(folder)
    return folder


def load_reference(folder, *, score=False, **changes):
    kind = _auto_class(transformers.AutoConfig.from_pretrained(folder), score)
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager", **changes).eval()


def save_adapter(folder, base, targets="all-linear", *, score=False, **settings):
    """B is not zero, so that A has a gradient from the start."""
    import peft  # ranks import this file, and need no PEFT

    torch.manual_seed(0)
    config = peft.LoraConfig(
        task_type="SEQ_CLS" if score else "CAUSAL_LM",
        r=4,
        lora_alpha=6,
        target_modules=targets,
        init_lora_weights=False,
        **settings,
    )
    peft.get_peft_model(load_reference(base, score=score), config).save_pretrained(folder)
    return folder


def load_shard(folder, layout, device, *, head="lm", dtype=torch.float32, temperature=1.0, factory=None):
    """This rank's pipeline, or None outside the layout."""
    groups = (factory or GroupFactory(device)).groups(layout)
    if groups is None:
        return None
    shape = shape_from_config(read_json(folder / "config.json"), head)
    stage = Stage(shape, groups, device, dtype)
    stage.load(StoredWeights(folder, shape))
    return Pipeline(stage, groups, temperature)


# With 12 KV heads, one tp need not divide the other.
SIZES = {
    "model_type": "llama",
    "num_hidden_layers": 5,
    "hidden_size": 24,
    "intermediate_size": 36,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 2,
    "vocab_size": 67,
}
SHAPE = shape_from_config(SIZES)
LORA = SHAPE.with_lora(Lora(2, 1.5, (("q",), ("v",), ("down",))))
EXPERTS = shape_from_config(
    SIZES
    | {"model_type": "qwen3_moe", "num_hidden_layers": 2, "num_experts": 4, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 8}
)
