# The model's published architecture. A run reads the checkpoint's own config.json.
path: mistralai/Mistral-7B-v0.3
config:
  model_type: mistral
  num_hidden_layers: 32
  hidden_size: 4096
  intermediate_size: 14336
  num_attention_heads: 32
  num_key_value_heads: 8
  vocab_size: 32768
  max_position_embeddings: 32768
  tie_word_embeddings: false
  sliding_window: null
