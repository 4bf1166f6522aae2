name: rloo
group_size: 4
kl_coef: 0.05
