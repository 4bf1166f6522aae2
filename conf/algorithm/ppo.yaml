name: ppo
minibatches: 4
kl_coef: 0.05
