# @package _global_
# GRPO with DAPO's clipping and length penalty on DAPO-Math-17k, for a model with experts, as verl's
# examples/grpo_trainer/run_qwen3_30b_a3b_megatron.sh has it at commit 1f4a45bc.
# Give data.path and data.eval_path. docs/from-verl.md says what differs.
defaults:
  - override /algorithm: grpo
  - override /model@actor: qwen3_30b_a3b

actor:
  path: Qwen/Qwen3-30B-A3B-Base
epochs: 1000
batch_size: 512
context_length: 10240
max_prompt_length: 2048
generation:
  max_new_tokens: 8192
data:
  overlong: drop
reward:
  function: math
algorithm:
  group_size: 8
  minibatches: 32 # 512 prompts over a ppo_mini_batch_size of 16
  kl_coef: 0
  clip_high: 0.28
  dual_clip: 10
  overlong_tokens: 4096
  overlong_penalty: 0.5 # verl's is 1, beside scores of -1 and 1 where ours are 0 and 1
  recompute_logprobs: true
optimizer:
  lr: 1e-5
  weight_decay: 0.01
checkpoint:
  every: 50
evaluation:
  every: 5
  responses: 1
