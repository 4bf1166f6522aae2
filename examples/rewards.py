"""Reward functions in both signatures. Use one with reward.function=rewards.py:NAME."""

import re


def brief_with_a_number(completions, **columns):
    """TRL's signature. A format reward: half for giving a number, and half for being short."""
    texts = [each if isinstance(each, str) else each[-1]["content"] for each in completions]
    return [0.5 * bool(re.search(r"\d", text)) + 0.5 * max(0.0, 1 - len(text) / 300) for text in texts]


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    """verl's signature. 1 if the response contains the ground truth."""
    return float(str(ground_truth) in solution_str)
