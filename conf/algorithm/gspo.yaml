# Zheng et al., 2025, arXiv 2507.18071. Its ranges are narrower than the sampler's rounding in bfloat16.
name: gspo
group_size: 8
minibatches: 4
ratio: sequence
loss_mean: sequence
clip: 3e-4
clip_high: 4e-4
recompute_logprobs: true
