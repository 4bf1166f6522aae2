# Random weights and one token per byte, for offline trials.
path: null
config:
  model_type: llama
  num_hidden_layers: 4
  hidden_size: 64
  intermediate_size: 128
  num_attention_heads: 4
  num_key_value_heads: 2
  vocab_size: 257
  max_position_embeddings: 16384
  tie_word_embeddings: true
  bos_token_id: 256
  eos_token_id: 256
