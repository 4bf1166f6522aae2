# MiniMax, 2025, arXiv 2506.13585. The cap of 5 is from Khatri et al., 2025, arXiv 2510.13786.
name: cispo
group_size: 8
minibatches: 4
clip_mode: weight
clip_high: 4.0
