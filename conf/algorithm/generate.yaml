# @package _global_
algorithm:
  name: generate
data:
  shuffle: false
logging:
  samples: -1
