"""Reads the ground truths of the built-in rewards. A truth with two readings, or none, is refused."""

import contextlib
import math
import re
from fractions import Fraction
from typing import Any

from real_hpc.core.errors import UserError

_DECIMALS = r"(?:\.\d{1,999})?"
_GROUPED = r"[1-9]\d{0,2}(?P<separator>[, '\u2019\xa0\u202f\u2009])\d{3}(?:(?P=separator)\d{3}){0,99}"
_PLAIN_NUMBER = re.compile(
    r"(?P<sign>[-+]?)(?:[$£€] ?(?P<later_sign>-?))?"
    rf"(?P<digits>(?:{_GROUPED}|\d{{1,999}}){_DECIMALS}|\.\d{{1,999}})"
    rf"(?P<exponent>[eE][-+]?\d{{1,3}})?(?: ?/ ?(?P<divisor>\d{{1,999}}{_DECIMALS}))?(?:\s?[$£€])?"
)
_MONTH = r"(?:jan|feb|m[aä]r|mrz|apr|ma[yi]|jun|jul|aug|sep|o[ck]t|nov|de[cz])[a-z]*\.?"
_DAMAGE = {
    r"#[¡¿]?[^\W\d_a-z][\w/.]*[!?]?|#{3,}|Err:\d+|(?i:n/a|nan|null)|<NA>|[-–—?]+": (
        "is a spreadsheet's error, or a missing value"
    ),
    rf"(?i:\d\d?[-./ ]+{_MONTH}(?:[-./ ]+\d+)?|{_MONTH}[-./ ]+\d+(?:, \d{{4}})?)"
    r"|(?:\d{4}([-./])\d\d?\1\d\d?|\d\d?([-./])\d\d?\2(?:\d\d){1,2})(?:[ T][\d:.]+(?:Z| [AP]M)?)?"
    r"|(?:\d{4}年)?\d\d?月\d\d?日": (
        "is a date, as spreadsheets make of fractions and decimals; write the number"
    ),
}
_SCIENTIFIC = re.compile(r"-?\d(?:[.,](?P<decimals>\d+))?E\+(?P<exponent>\d{1,3})")
_DECIMAL_COMMA = re.compile(r"[-\u2212]?[$£€]?\d[\d. \xa0\u202f]*,\d+(?:\s?[%€])?|-?\d{1,3}(?:\.\d{3}){2,}")
_THREE_DIGITS = re.compile(r"[-\u2212]?[$£€]?[1-9]\d{0,2}[.,]\d{3}(?:\s?[%€])?")


def is_missing(value: Any) -> bool:
    return value is None or not str(value).strip() or (isinstance(value, float) and math.isnan(value))


def ground_truths(reward_model: list[Any] | None, *columns: list[Any] | None) -> list[Any]:
    """Each row's value in the first column that has one. In mixed data, rows use different columns.

    verl's column comes first, because its scripts may leave a raw answer beside the cleaned one.
    """
    verls = [value if isinstance(value, dict) else None for value in reward_model or []]
    given = [
        [value.get("ground_truth") if isinstance(value, dict) else value for value in column]
        for column in (verls, *columns)
        if column
    ]
    return [next((value for value in row if not is_missing(value)), None) for row in zip(*given)]


def refusal(truth: Any, problem: str) -> UserError:
    text = repr(truth)
    return UserError(f"the ground truth {text if len(text) <= 80 else '…' + text[-80:]} {problem}")


def answer_text(truth: Any) -> str:
    """The truth as text. A worked solution that ends with `#### N` gives N."""
    if isinstance(truth, list) and len(truth) == 1:
        [truth] = truth
    if is_missing(truth):
        raise UserError("the ground truth is empty; fill it in, or remove the row")
    if isinstance(truth, bool | list | dict):
        raise refusal(truth, "is not one number or text")
    _, mark, text = str(truth).rpartition("####")
    text = text.strip()
    first_line, _, rest = (part.strip() for part in text.partition("\n"))
    if mark and rest and "\\boxed" not in rest:  # Before a box, #### starts a Markdown heading.
        if plain_number(first_line) is None:
            raise refusal(truth, "has several lines after its last ####; put the answer in \\boxed{}")
        text = first_line
    for pattern, problem in _DAMAGE.items():
        if re.fullmatch(pattern, text or "####"):
            raise refusal(truth, problem)
    number = _SCIENTIFIC.fullmatch(text)
    if number and len(number["decimals"] or "") < int(number["exponent"]):
        raise refusal(truth, "may be a spreadsheet's rounded form of a number; write all its digits")
    return text


def plain_number(text: str) -> Fraction | None:
    """Reads a decimal or a fraction, which may have a currency sign and separators. Other text gives None."""
    if number := _PLAIN_NUMBER.fullmatch(text.replace("\u2212", "-")):
        digits = re.sub(r"[^\d.]", "", number["digits"]) + (number["exponent"] or "")
        with contextlib.suppress(ZeroDivisionError):
            value = Fraction(digits) / Fraction(number["divisor"] or 1)
            return -value if "-" in (number["sign"], number["later_sign"]) else value
    return None


def refuse_decimal_comma(truth: Any) -> None:
    text = answer_text(truth)
    if _DECIMAL_COMMA.fullmatch(text) and plain_number(text) is None:
        raise refusal(truth, "may have a decimal comma; write 3.5 for a number, or 3, 5 for a list")


def may_be_thousands_or_decimals(truth: Any) -> bool:
    """1,250 and 1.250 swap their meanings where the comma is the decimal mark."""
    return bool(_THREE_DIGITS.fullmatch(str(truth).strip()))


def shows_a_decimal_point(truth: Any) -> bool:
    text = str(truth).strip()
    return "." in text and plain_number(text) is not None and not may_be_thousands_or_decimals(text)
