"""Rewards for GSM8K, whose answers end with `#### N`. They use TRL's signature."""

import re
from fractions import Fraction
from typing import Any

from real_hpc.errors import UserError

_DIGITS = r"\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d{1,1000}(?:\.\d{1,1000})?|\.\d{1,1000}"
_NUMBER = re.compile(rf"(?<![\d.])(-?)\$?(-?)({_DIGITS})(?: ?/ ?(\d{{1,1000}}(?:\.\d{{1,1000}})?))?")
_MARKED = re.compile(rf"####\s*(?={_NUMBER.pattern})|\\boxed\{{(?P<boxed>(?:[^{{}}]|\{{[^{{}}]*\}})*)")
# After a number, these make it part of a larger expression.
_MORE_MATHS = re.compile(r"\^|e[-+]?\d|\s*\\(?:pi|sqrt|times|cdot|div)|\s*[-+*×:]\s*\d|[ \t]+\d+/\d")
_LATEX = [
    (r"\u2212", "-"),
    (r"\{,\}", ","),
    (r"\\[,!]|\^\{?\\circ\}?", ""),
    (r"\\([$% ])", r"\1"),
    (r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}", r" \1"),
    (r"\\[dt]?frac(?:\{(-?[\d.,]+)\}|(\d))(?:\{([\d.]+)\}|(\d))", r" \1\2/\3\4"),
    (r"- (?=\d+/)", "-"),
]


def text_of(completion: Any) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def _without_latex(text: str) -> str:
    for pattern, plain in _LATEX:
        text = re.sub(pattern, plain, text)
    return text


def _value(number: re.Match[str]) -> Fraction | None:
    before, after, digits, divisor = number.groups()
    if not Fraction(divisor or 1) or _MORE_MATHS.match(number.string, number.end()):
        return None
    return Fraction((before or after) + digits.replace(",", "")) / Fraction(divisor or 1)


def _marked_answers(text: str) -> list[str]:
    """What follows each `####`, and the contents of each `\\boxed{}` that has a digit."""
    answers = [
        text[mark.end() :] if mark["boxed"] is None else mark["boxed"].rpartition("=")[2].strip()
        for mark in _MARKED.finditer(text)
    ]
    return [answer for answer in answers if re.search(r"\d", answer)]


def final_number(text: str) -> Fraction | None:
    """The last marked answer, or else the last number of all. None if that is no plain number or fraction."""
    text = _without_latex(text)
    if marked := _marked_answers(text):
        number = _NUMBER.match(marked[-1])
    else:
        number = [None, *_NUMBER.finditer(text)][-1]
    return number and _value(number)


def ground_truths(answer: list[Any] | None, reward_model: list[Any] | None) -> list[Any]:
    """From the `answer` column, or from verl's `reward_model`."""
    return answer or [model["ground_truth"] for model in reward_model or []]


def gsm8k(
    completions: list[Any], answer: list[Any] | None = None, reward_model: list[Any] | None = None
) -> list[float]:
    """1 for the right number."""
    truths = [final_number(str(truth)) for truth in ground_truths(answer, reward_model)]
    if not truths or None in truths:
        raise UserError("gsm8k needs a number in the column `answer` or in `reward_model.ground_truth`")
    return [float(final_number(text_of(each)) == truth) for each, truth in zip(completions, truths)]


def gsm8k_format(completions: list[Any]) -> list[float]:
    """1 for marking a number as the answer, right or wrong."""
    answers = [_marked_answers(_without_latex(text_of(completion))) for completion in completions]
    return [float(any(map(_NUMBER.match, each))) for each in answers]
