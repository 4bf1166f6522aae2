# The model's published architecture. A run reads the checkpoint's own config.json.
path: google/gemma-3-12b-it
config:
  model_type: gemma3
  text_config:
    num_hidden_layers: 48
    hidden_size: 3840
    intermediate_size: 15360
    num_attention_heads: 16
    num_key_value_heads: 8
    head_dim: 256
    vocab_size: 262208
    max_position_embeddings: 131072
    sliding_window: 1024
