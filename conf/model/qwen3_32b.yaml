# The model's published architecture. A run reads the checkpoint's own config.json.
path: Qwen/Qwen3-32B
config:
  model_type: qwen3
  num_hidden_layers: 64
  hidden_size: 5120
  intermediate_size: 25600
  num_attention_heads: 64
  num_key_value_heads: 8
  vocab_size: 151936
  max_position_embeddings: 40960
  tie_word_embeddings: false
  head_dim: 128
