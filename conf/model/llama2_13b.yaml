# The model's published architecture. A run reads the checkpoint's own config.json.
path: meta-llama/Llama-2-13b-hf
config:
  model_type: llama
  num_hidden_layers: 40
  hidden_size: 5120
  intermediate_size: 13824
  num_attention_heads: 40
  num_key_value_heads: 40
  vocab_size: 32000
  max_position_embeddings: 4096
  tie_word_embeddings: false
