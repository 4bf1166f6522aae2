# A Llama 3 shape between 8B and 70B, for planning and benchmarks. No such checkpoint exists.
path: null
config:
  model_type: llama
  num_hidden_layers: 48
  hidden_size: 8192
  intermediate_size: 22016
  num_attention_heads: 64
  num_key_value_heads: 8
  vocab_size: 128256
  max_position_embeddings: 131072
  tie_word_embeddings: false
  rope_theta: 500000
