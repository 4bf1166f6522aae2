# The model's published architecture. A run reads the checkpoint's own config.json.
path: Qwen/Qwen2.5-14B
config:
  model_type: qwen2
  num_hidden_layers: 48
  hidden_size: 5120
  intermediate_size: 13824
  num_attention_heads: 40
  num_key_value_heads: 8
  vocab_size: 152064
  max_position_embeddings: 131072
  tie_word_embeddings: false
