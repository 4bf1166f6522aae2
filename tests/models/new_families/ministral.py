"""Ministral: Mistral with a sliding window in only some layers."""

from real_hpc.models.families import llama
from real_hpc.models.family import SLIDING, Family, Settings, read_layer_kinds, windows_of, with_defaults
from real_hpc.models.spec import ModelShape


def _read_config(settings: Settings) -> ModelShape:
    settings = with_defaults(settings, {"sliding_window": 4096})
    kinds = read_layer_kinds(settings, [SLIDING] * settings["num_hidden_layers"])
    return llama.read_decoder(settings, kv_heads=8, max_positions=131072, windows=windows_of(settings, kinds))


FAMILY = Family(_read_config, llama.TENSORS, "MinistralForCausalLM", "MinistralForSequenceClassification")
