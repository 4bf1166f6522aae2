# The model's published architecture. A run reads the checkpoint's own config.json.
path: Qwen/Qwen3-8B
config:
  model_type: qwen3
  num_hidden_layers: 36
  hidden_size: 4096
  intermediate_size: 12288
  num_attention_heads: 32
  num_key_value_heads: 8
  vocab_size: 151936
  max_position_embeddings: 40960
  tie_word_embeddings: false
  head_dim: 128
