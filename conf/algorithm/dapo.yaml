# @package _global_
# Yu et al., 2025, arXiv 2503.14476. It penalises the last 4,096 of 20,480 tokens, which is a fifth.
algorithm:
  name: dapo
  group_size: 16
  minibatches: 16
  clip_high: 0.28
  overlong_tokens: null
rollout:
  drop_equal_rewards: true
