# The model's published architecture. A run reads the checkpoint's own config.json.
path: Qwen/Qwen3-1.7B
config:
  model_type: qwen3
  num_hidden_layers: 28
  hidden_size: 2048
  intermediate_size: 6144
  num_attention_heads: 16
  num_key_value_heads: 8
  vocab_size: 151936
  max_position_embeddings: 40960
  tie_word_embeddings: true
  head_dim: 128
