name: grpo
group_size: 8
kl_coef: 0.04
