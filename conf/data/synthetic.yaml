# @package _global_
# The paper's benchmark workload: random prompts and responses, all at full length.
data:
  synthetic: true
generation:
  ignore_eos: true
