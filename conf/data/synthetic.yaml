# @package _global_
# The paper's benchmark workload: random prompts and responses, at full length unless lengths.* is set.
data:
  synthetic: true
generation:
  ignore_eos: true
