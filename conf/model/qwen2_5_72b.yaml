# The model's published architecture. A run reads the checkpoint's own config.json.
path: Qwen/Qwen2.5-72B
config:
  model_type: qwen2
  num_hidden_layers: 80
  hidden_size: 8192
  intermediate_size: 29568
  num_attention_heads: 64
  num_key_value_heads: 8
  vocab_size: 152064
  max_position_embeddings: 131072
  tie_word_embeddings: false
