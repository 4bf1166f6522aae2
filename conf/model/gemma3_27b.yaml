# The model's published architecture. A run reads the checkpoint's own config.json.
path: google/gemma-3-27b-it
config:
  model_type: gemma3
  text_config:
    num_hidden_layers: 62
    hidden_size: 5376
    intermediate_size: 21504
    num_attention_heads: 32
    num_key_value_heads: 16
    head_dim: 128
    vocab_size: 262208
    max_position_embeddings: 131072
    sliding_window: 1024
