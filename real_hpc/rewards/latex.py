"""The `math` reward: whether a response's answer equals the ground truth, as math-verify judges it."""

from typing import Any

from real_hpc.errors import UserError
from real_hpc.rewards.gsm8k import ground_truths, text_of


def same_answer(
    completions: list[Any],
    answer: list[Any] | None = None,
    reward_model: list[Any] | None = None,
    solution: list[Any] | None = None,
) -> list[float | None]:
    """None where the ground truth cannot be parsed, as in TRL's `accuracy_reward`."""
    try:
        from math_verify import parse, verify
    except ImportError:
        raise UserError("it needs math-verify; install real-hpc with the extra `math`") from None
    truths = ground_truths(answer, reward_model, solution)
    if not truths:
        raise UserError("math needs the column `answer`, `reward_model.ground_truth` or `solution`")
    scores: list[float | None] = []
    for completion, truth in zip(completions, truths):
        text = "" if truth is None else str(truth).rpartition("####")[2].strip()
        # math-verify reads LaTeX only between delimiters, and a bare answer has none.
        delimited = any(mark in text.replace("\\$", "") for mark in ("$", "\\boxed", "\\[", "\\("))
        gold = parse(text if delimited else f"\\boxed{{{text}}}") if text else []
        scores.append(float(verify(gold, parse(text_of(completion)))) if gold else None)
    return scores
