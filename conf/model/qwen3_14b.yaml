# The model's published architecture. A run reads the checkpoint's own config.json.
path: Qwen/Qwen3-14B
config:
  model_type: qwen3
  num_hidden_layers: 40
  hidden_size: 5120
  intermediate_size: 17408
  num_attention_heads: 40
  num_key_value_heads: 8
  vocab_size: 151936
  max_position_embeddings: 40960
  tie_word_embeddings: false
  head_dim: 128
