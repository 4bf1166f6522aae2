# The model's published architecture. A run reads the checkpoint's own config.json.
path: Qwen/Qwen2.5-3B
config:
  model_type: qwen2
  num_hidden_layers: 36
  hidden_size: 2048
  intermediate_size: 11008
  num_attention_heads: 16
  num_key_value_heads: 2
  vocab_size: 151936
  max_position_embeddings: 32768
  tie_word_embeddings: true
