# The model's published architecture. A run reads the checkpoint's own config.json.
path: HuggingFaceTB/SmolLM3-3B
config:
  model_type: smollm3
  num_hidden_layers: 36
  hidden_size: 2048
  intermediate_size: 11008
  num_attention_heads: 16
  num_key_value_heads: 4
  vocab_size: 128256
  max_position_embeddings: 65536
  tie_word_embeddings: true
