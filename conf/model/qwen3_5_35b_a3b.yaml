# The model's published architecture. A run reads the checkpoint's own config.json.
path: Qwen/Qwen3.5-35B-A3B
config:
  model_type: qwen3_5_moe
  tie_word_embeddings: false
  text_config:
    num_hidden_layers: 40
    hidden_size: 2048
    num_attention_heads: 16
    num_key_value_heads: 2
    head_dim: 256
    linear_num_key_heads: 16
    linear_num_value_heads: 32
    num_experts: 256
    num_experts_per_tok: 8
    moe_intermediate_size: 512
    shared_expert_intermediate_size: 512
    vocab_size: 248320
    max_position_embeddings: 262144
