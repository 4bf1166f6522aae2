"""Rewards for GSM8K, whose answers end with `#### N`. They use TRL's signature."""

import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from real_hpc.core.errors import UserError
from real_hpc.rewards.truths import answer_text, ground_truths, plain_number, refusal, refuse_decimal_comma

# Python refuses to convert over 4,300 digits, and a response may repeat itself for longer.
_DECIMALS = r"(?:\.\d{1,999})"
_DIGITS = rf"\d{{1,3}}(?:,\d{{3}}){{1,99}}(?!\d){_DECIMALS}?|\d{{1,999}}{_DECIMALS}?|{_DECIMALS}"
_NUMBER = re.compile(rf"(?<![\d.])(-?)\$?(-?)({_DIGITS})(?: ?/ ?(\d{{1,999}}{_DECIMALS}?))?")
_MARK = re.compile(rf"####\s*(?={_NUMBER.pattern})|\\boxed\s*\{{")
# Outside a box, these signs make the number before them part of a larger expression.
_MORE_MATHS = re.compile(r"\^|e[-+]?\d|\\(?:pi|sqrt|times|cdot)|[-+*×]\d")
_LATEX = [
    (r"\u2212", "-"),
    (r"\{,\}", ","),
    (r"\\[,!;: ]|\^\{?\\circ\}?", ""),
    (r"\\([$%])", r"\1"),
    (r"\\[dt]?frac(?:\{(-?[\d.,]+)\}|(\d))(?:\{([\d.]+)\}|(\d))", r" \1\2/\3\4"),
    (r"- (?=\d+/)", "-"),
]
# Units, styling and words that name no variable do not change the value in a box.
_DECORATION = re.compile(
    r"\\(?:text\w*|mathrm|mbox)\{[^{}\d]*\}(?:\^\{?[23]\}?)?|\\(?:text\w*|math\w+|boldsymbol|displaystyle|q?quad)"
    r"|(?<![\\a-zA-Z])[a-zA-Z]{2,}|[{}$£€%°:~]|\*\*|\.\s*\Z"
)
# A ground truth may be a sentence with one number. These words would change that number's value.
_WORD = (
    r"(?!(?i:minus|negative|not|twice|double|hundred|thousand|(?:m|b|tr)illion(?:en)?|lakh|crore|dozen|half"
    r"|halves|third|quarter|(?:four|fif|six|seven|eigh|nin|ten|hundred|thousand)th|squared|cubed|root|pi"
    r"|mio|mrd|mn|bn)s?\b|(?i:[kmb])\b|[百千万萬亿億])[^\W\d_]+[.,:]?"
)
_SENTENCE = re.compile(rf"(?:{_WORD}\s+)*(.+?)\s?[%°]?(?:\s+{_WORD})*\.?", re.DOTALL)
_CONCLUSION = re.compile(r"answer is:?|answer:", re.IGNORECASE)


def text_of(completion: Any) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def _without_latex(text: str) -> str:
    for pattern, plain in _LATEX:
        text = re.sub(pattern, plain, text)
    return text


def _value(number: re.Match[str] | None) -> Fraction | None:
    if number is None or _MORE_MATHS.match(number.string, number.end()):
        return None
    before, after, digits, divisor = number.groups()
    if not Fraction(divisor or 1):
        return None
    return Fraction((before or after) + digits.replace(",", "")) / Fraction(divisor or 1)


def box_contents(text: str) -> str:
    """`text` starts inside the box."""
    depth = 1
    for brace in re.finditer("[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return text[: brace.start()]
    return text


def _marked_numbers(text: str) -> Iterator[re.Match[str] | None]:
    """The marked numbers, from the last to the first. A box with other maths gives None."""
    for mark in reversed(list(_MARK.finditer(text))):
        if mark[0].startswith("#"):
            yield _NUMBER.match(text, mark.end())
            continue
        contents = box_contents(text[mark.end() : mark.end() + 1000])
        if re.search(r"\d", contents):
            yield _NUMBER.fullmatch(_DECORATION.sub("", contents.rpartition("=")[2]).strip())


def final_number(text: str) -> Fraction | None:
    """The last marked answer, or else the last number. Gives None unless that is a number or a fraction."""
    text = _without_latex(text)
    return _value(next(_marked_numbers(text), [None, *_NUMBER.finditer(text)][-1]))


def true_number(truth: Any) -> Fraction:
    """Unlike a response, a ground truth must state exactly one number."""
    text = _without_latex(answer_text(truth))
    if "\\boxed" in text:
        boxed = box_contents(text.rpartition("\\boxed")[2].partition("{")[2])
        text = _DECORATION.sub("", boxed)
    text = _CONCLUSION.split(text)[-1].split("=", 1)[-1].strip()
    sentence = _SENTENCE.fullmatch(text)
    if sentence and (number := plain_number(sentence[1].strip("*$"))) is not None:
        return number
    refuse_decimal_comma(truth)
    raise refusal(
        truth, "is not one plain number; write one, or end a worked solution with #### and the number"
    )


def gsm8k(
    completions: list[Any], answer: list[Any] | None = None, reward_model: list[Any] | None = None
) -> list[float]:
    """Gives 1 for the right number. The ground truth is in the column `answer` or verl's `reward_model`."""
    truths = [true_number(truth) for truth in ground_truths(reward_model, answer)]
    if not truths:
        raise UserError("gsm8k needs a number in the column `answer` or in `reward_model.ground_truth`")
    return [float(final_number(text_of(each)) == truth) for each, truth in zip(completions, truths)]


def gsm8k_format(completions: list[Any]) -> list[float]:
    """Gives 1 for marking a number as the answer, right or wrong."""
    return [float(any(_marked_numbers(_without_latex(text_of(each))))) for each in completions]
