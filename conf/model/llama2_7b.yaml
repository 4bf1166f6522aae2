# The model's published architecture. A run reads the checkpoint's own config.json.
path: meta-llama/Llama-2-7b-hf
config:
  model_type: llama
  num_hidden_layers: 32
  hidden_size: 4096
  intermediate_size: 11008
  num_attention_heads: 32
  num_key_value_heads: 32
  vocab_size: 32000
  max_position_embeddings: 4096
  tie_word_embeddings: false
