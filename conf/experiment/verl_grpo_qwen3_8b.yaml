# @package _global_
# GRPO on GSM8K and MATH, as verl's examples/grpo_trainer/run_qwen3_8b_fsdp.sh has it at commit 08aef7ff.
# Give data.path and data.eval_path. docs/from-verl.md says what differs.
defaults:
  - override /algorithm: grpo
  - override /model@actor: qwen3_8b

epochs: 15
batch_size: 1024
context_length: 3072
max_prompt_length: 1024
generation:
  max_new_tokens: 2048
data:
  overlong: drop
reward:
  function: math
algorithm:
  group_size: 5
  minibatches: 4 # 1,024 prompts over a ppo_mini_batch_size of 256
  kl_coef: 0.001
  dual_clip: 3
  recompute_logprobs: true
optimizer:
  lr: 1e-6
  weight_decay: 0.01
checkpoint:
  every: 20
evaluation:
  every: 5
  at_start: true
  temperature: 0
  responses: 1
