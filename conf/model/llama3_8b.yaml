# The model's published architecture. A run reads the checkpoint's own config.json.
path: meta-llama/Llama-3.1-8B
config:
  model_type: llama
  num_hidden_layers: 32
  hidden_size: 4096
  intermediate_size: 14336
  num_attention_heads: 32
  num_key_value_heads: 8
  vocab_size: 128256
  max_position_embeddings: 131072
  tie_word_embeddings: false
  rope_theta: 500000
