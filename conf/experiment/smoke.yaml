# @package _global_
# All three stages with tiny random models, offline.
defaults:
  - override /model@actor: tiny
  - override /model@reward: tiny

iterations: 3
batch_size: 8
context_length: 128
generation:
  max_new_tokens: 8
algorithm:
  minibatches: 2
optimizer:
  lr: 1e-3
plan:
  seconds: 2
