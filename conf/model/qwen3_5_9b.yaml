# The model's published architecture. A run reads the checkpoint's own config.json.
path: Qwen/Qwen3.5-9B
config:
  model_type: qwen3_5
  tie_word_embeddings: false
  text_config:
    num_hidden_layers: 32
    hidden_size: 4096
    intermediate_size: 12288
    num_attention_heads: 16
    num_key_value_heads: 4
    head_dim: 256
    linear_num_key_heads: 16
    linear_num_value_heads: 32
    vocab_size: 248320
    max_position_embeddings: 262144
