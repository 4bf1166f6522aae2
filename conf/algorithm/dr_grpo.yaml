# Liu et al., 2025, arXiv 2503.20783.
name: dr_grpo
group_size: 8
divide_by_deviation: false
loss_mean: constant
