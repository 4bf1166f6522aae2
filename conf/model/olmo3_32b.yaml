# The model's published architecture. A run reads the checkpoint's own config.json.
path: allenai/Olmo-3-1125-32B
config:
  model_type: olmo3
  num_hidden_layers: 64
  hidden_size: 5120
  intermediate_size: 27648
  num_attention_heads: 40
  num_key_value_heads: 8
  vocab_size: 100278
  max_position_embeddings: 65536
  tie_word_embeddings: false
  sliding_window: 4096
  rope_scaling:
    rope_type: yarn
    factor: 8.0
    original_max_position_embeddings: 8192
