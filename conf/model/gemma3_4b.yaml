# The model's published architecture. A run reads the checkpoint's own config.json.
path: google/gemma-3-4b-it
config:
  model_type: gemma3
  text_config:
    num_hidden_layers: 34
    hidden_size: 2560
    intermediate_size: 10240
    num_attention_heads: 8
    num_key_value_heads: 4
    head_dim: 256
    vocab_size: 262208
    max_position_embeddings: 131072
    sliding_window: 1024
