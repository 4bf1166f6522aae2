"""Rewards for GSM8K, whose answers end with `#### N`. They use TRL's signature."""

import re
from decimal import Decimal
from typing import Any

_NUMBER = r"(?<![\d.])(-?)\$?(-?)(\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|\.\d+)"
_MARKED = re.compile(r"(?:####|\\boxed\{)\s*" + _NUMBER)


def _text(completion: Any) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def final_number(text: str) -> Decimal | None:
    """The last number after `####` or in `\\boxed{}`, or else the last number of all."""
    text = text.replace("\u2212", "-")
    found = _MARKED.findall(text) or re.findall(_NUMBER, text)
    if not found:
        return None
    before, after, digits = found[-1]
    return Decimal((before or after) + digits.replace(",", ""))


def gsm8k(
    completions: list[Any], answer: list[Any] | None = None, reward_model: list[Any] | None = None
) -> list[float]:
    """1 for the right number. The ground truth is in the `answer` column, or in verl's `reward_model`."""
    truths = [
        final_number(str(truth))
        for truth in answer or [model["ground_truth"] for model in reward_model or []]
    ]
    if not truths or None in truths:
        raise ValueError("gsm8k needs a number in the column `answer` or in `reward_model.ground_truth`")
    return [float(final_number(_text(completion)) == truth) for completion, truth in zip(completions, truths)]


def gsm8k_format(completions: list[Any]) -> list[float]:
    """1 for marking a number as the answer, right or wrong."""
    return [float(_MARKED.search(_text(completion)) is not None) for completion in completions]
