name: remax
kl_coef: 0.05
