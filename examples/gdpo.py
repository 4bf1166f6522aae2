"""GDPO (Liu et al., 2026, arXiv 2601.05242). Use it with algorithm.advantage=real_hpc.examples.gdpo:gdpo."""


def gdpo(rewards, scores, lengths, **columns):
    total = 0
    for score in scores.values():
        scaled = (score - score.mean(1, keepdim=True)) / (score.std(1, keepdim=True) + 1e-4)
        total = total + scaled.nan_to_num()  # A function that returned None adds nothing to its group.
    return (total - total.mean()) / (total.std() + 1e-4)
