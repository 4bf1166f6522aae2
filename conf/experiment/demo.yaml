# @package _global_
# PPO teaches a small model to continue reviews positively, in a few minutes on two CPU cores.
actor:
  path: HuggingFaceTB/SmolLM2-135M
reward:
  path: distilbert/distilbert-base-uncased-finetuned-sst-2-english
iterations: 15
batch_size: 32
context_length: 32
generation:
  max_new_tokens: 12
algorithm:
  minibatches: 2
  kl_coef: 0.02
optimizer:
  lr: 5e-5
plan:
  seconds: 5
