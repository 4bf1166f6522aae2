# The model's published architecture. A run reads the checkpoint's own config.json.
path: Qwen/Qwen3-235B-A22B
config:
  model_type: qwen3_moe
  num_hidden_layers: 94
  hidden_size: 4096
  intermediate_size: 12288
  num_attention_heads: 64
  num_key_value_heads: 4
  vocab_size: 151936
  max_position_embeddings: 40960
  tie_word_embeddings: false
  head_dim: 128
  num_experts: 128
  num_experts_per_tok: 8
  moe_intermediate_size: 1536
  norm_topk_prob: true
