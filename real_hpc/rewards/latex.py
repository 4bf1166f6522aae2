"""The `math` reward: whether a response's answer equals the ground truth, as math-verify judges it."""

import re
from typing import Any

from real_hpc.core.errors import UserError
from real_hpc.rewards.gsm8k import box_contents, text_of
from real_hpc.rewards.truths import answer_text, ground_truths, plain_number, refusal


def _math_verify() -> Any:
    try:
        import math_verify
    except ImportError:
        raise UserError("math needs math-verify; install real-hpc with the extra `math`") from None
    return math_verify


def _as_latex(truth: Any) -> str:
    text = answer_text(truth)
    number = plain_number(text)
    if number is not None and not re.fullmatch(r"-?[0-9.]+", text):
        text = str(number)  # math-verify reads "1 197" as 198, and "1e-05" as e - 5.
    # math-verify reads LaTeX only between delimiters, and a bare answer has none.
    if any(mark in text.replace("\\$", "") for mark in ("$", "\\boxed", "\\[", "\\(")):
        return text
    unescaped = re.sub(r"\\[{}]", "", text)
    if unescaped.count("{") != unescaped.count("}"):
        raise refusal(truth, "has a brace that is not closed or not opened")
    return f"\\boxed{{{text}}}"


def _parsed(truth: Any, **options: Any) -> list[Any]:
    gold = _math_verify().parse(_as_latex(truth), **options)
    if not gold:
        raise refusal(truth, "has no answer that math-verify can find; put the answer in \\boxed{}")
    return gold


def check_expression(truth: Any) -> None:
    """Refuses a truth without an answer. A box with a digit always has one, so most rows need no parse."""
    _, box, rest = _as_latex(truth).rpartition("\\boxed{")
    if not (box and re.search(r"\d", box_contents(rest))):
        _parsed(truth, parsing_timeout=None)  # math-verify's timer needs the main thread.


def same_answer(
    completions: list[Any],
    answer: list[Any] | None = None,
    reward_model: list[Any] | None = None,
    solution: list[Any] | None = None,
) -> list[float | None]:
    """Gives None for a row without a ground truth. In mixed data, another function scores that row."""
    math_verify = _math_verify()
    truths = ground_truths(reward_model, answer, solution)
    if not truths:
        raise UserError("math needs the column `answer`, `reward_model.ground_truth` or `solution`")
    return [
        None if truth is None else float(math_verify.verify(_parsed(truth), math_verify.parse(text_of(each))))
        for each, truth in zip(completions, truths)
    ]
