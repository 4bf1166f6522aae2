# The model's published architecture. A run reads the checkpoint's own config.json.
path: meta-llama/Llama-3.1-70B
config:
  model_type: llama
  num_hidden_layers: 80
  hidden_size: 8192
  intermediate_size: 28672
  num_attention_heads: 64
  num_key_value_heads: 8
  vocab_size: 128256
  max_position_embeddings: 131072
  tie_word_embeddings: false
  rope_theta: 500000
