# @package _global_
# The paper's benchmark load: random prompts and responses, all at full length.
data:
  synthetic: true
generation:
  ignore_eos: true
