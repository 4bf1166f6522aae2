"""GDPO (Liu et al., 2026, arXiv 2601.05242). Use it with algorithm.advantage=real_hpc.examples.gdpo:gdpo."""


def gdpo(rewards, scores, lengths, reward_weights, **columns):
    total = 0
    for name, score in scores.items():
        score = score.double()  # Equal scores then have exactly their mean, and get no advantage.
        centred = (score - score.nanmean(1, keepdim=True)).nan_to_num()  # A missing score counts as the mean.
        total = total + reward_weights[name] * centred / (centred.std(1, keepdim=True) + 1e-4)
    return total / (total.std() + 1e-4)
