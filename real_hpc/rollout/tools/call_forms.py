"""Reads a turn's text, thoughts and tool calls in the forms that model families write.

Messages have the keys and values that TRL gives. Transformers' patterns for these forms are not used, because
they strip a value's indent, end a call at a tag inside a string, and miss some of Llama's calls.
"""

import ast
import contextlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from real_hpc.data.messages import Message

Calls = tuple[list[Any], int]
"""The calls that start at one place in a text, and where they end. Text that only looks like one has none."""

_JSON = json.JSONDecoder(strict=False)  # Models write code with real line breaks.
_SPACE = re.compile(r"\s*")
_THOUGHTS = {"<think>": "</think>", "[THINK]": "[/THINK]"}
_TURN_HEADER = re.compile(
    r"<\|im_start\|>assistant\n|<\|end_header_id\|>\n\n|\[/INST\]|\[/TOOL_RESULTS\]"
    r"|<\|assistant\|>(?:</think>)?"  # GLM-4.7 turns thinking off with a closing tag alone
)


def _after_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at


def _json_at(text: str, at: int) -> tuple[Any, int]:
    value, end = _JSON.raw_decode(text, _after_space(text, at))
    return value, _after_space(text, end)


def _after_tag(tag: str, text: str, at: int) -> int:
    if not text.startswith(tag, at):
        raise ValueError(f"{tag} must follow the arguments")
    return _after_space(text, at + len(tag))


def _hermes_calls(text: str, opening: re.Match[str]) -> Calls:
    call, end = _json_at(text, opening.end())
    return [call], _after_tag("</tool_call>", text, end)


_XML_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>\s*")
# One line break on each side of a value is markup. A closing tag counts only where the call goes on after it.
_XML_PARAMETER = re.compile(
    r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=[^>\n]+>|</function>\s*</tool_call>)",
    re.DOTALL,
)


def _tagged_arguments(argument: re.Pattern[str], text: str, at: int) -> tuple[dict[str, str], int]:
    """The pattern's two groups are an argument's name and its value."""
    arguments = {}
    while found := argument.match(text, at):
        arguments[found[1]] = found[2]
        at = found.end()
    return arguments, at


def _xml_calls(text: str, opening: re.Match[str]) -> Calls:
    function = _XML_FUNCTION.match(text, opening.end())
    if not function:
        raise ValueError("<function=NAME> must follow <tool_call>")
    arguments, end = _tagged_arguments(_XML_PARAMETER, text, function.end())
    end = _after_tag("</tool_call>", text, _after_tag("</function>", text, end))
    return [{"name": function[1], "arguments": arguments}], end


_GLM_FUNCTION = re.compile(r"\s*([^\s<]+)\s*")
_GLM_ARGUMENT = re.compile(
    r"<arg_key>([^<]+)</arg_key>\s*<arg_value>(.*?)</arg_value>\s*(?=<arg_key>|</tool_call>)", re.DOTALL
)


def _glm_calls(text: str, opening: re.Match[str]) -> Calls:
    function = _GLM_FUNCTION.match(text, opening.end())
    if not function:
        raise ValueError("a tool's name must follow <tool_call>")
    arguments, end = _tagged_arguments(_GLM_ARGUMENT, text, function.end())
    return [{"name": function[1], "arguments": arguments}], _after_tag("</tool_call>", text, end)


_LLAMA_CALL = re.compile(r'\{\s*"name"\s*:\s*"[^"]+"\s*,\s*"parameters"\s*:')


def _llama_calls(text: str, opening: re.Match[str]) -> Calls:
    """Without <|python_tag|>, JSON is a call only if it has a name and parameters, and ends the turn.

    Without that tag, a Python list of calls must be the whole turn.
    """
    if opening["list"]:
        try:
            return _python_calls(text), len(text)
        except ValueError:
            return [], opening.end()
    if name := opening["function"]:
        arguments, end = _json_at(text, opening.end())
        return [{"name": name, "arguments": arguments}], _after_tag("</function>", text, end)
    if opening["tag"]:
        is_json = re.match(r"\s*(?:\[\s*)?\{", text[opening.end() :])
        read_calls = _json_calls if is_json else _python_calls
        return read_calls(text[opening.end() :]), len(text)
    try:
        calls = _json_calls(text[opening.start() :])
    except ValueError:
        if _LLAMA_CALL.match(text, opening.start()) and text.rstrip().endswith("}"):
            raise
        return [], opening.end()
    if all(isinstance(call, dict) and "name" in call and call.keys() & _ARGUMENT_KEYS for call in calls):
        return calls, len(text)
    return [], _json_at(text, opening.start())[1]


_ARGUMENT_KEYS = {"parameters", "arguments"}


def _json_calls(text: str) -> list[Any]:
    """`text` must hold only calls or lists of calls, with white space or semicolons between them."""
    calls: list[Any] = []
    end = 0
    while end < len(text):
        value, end = _json_at(text, end)
        calls += value if isinstance(value, list) else [value]
        end = _after_space(text, end + text.startswith(";", end))
    return calls


def _python_calls(text: str) -> list[Any]:
    """Llama 3.1 writes `name.call(a=1)` for its built-in tools, and Llama 3.2 writes `[name(a=1)]`."""
    try:
        tree = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, MemoryError):
        raise ValueError("it is neither JSON nor a Python call") from None
    calls = []
    for call in tree.elts if isinstance(tree, ast.List) else [tree]:
        if not isinstance(call, ast.Call) or call.args or not all(each.arg for each in call.keywords):
            raise ValueError("it must call a tool with named arguments")
        try:
            arguments = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
        except ValueError:  # Python's message holds an address, which differs between runs.
            raise ValueError("its arguments must be plain values") from None
        calls.append({"name": ast.unparse(call.func).removesuffix(".call"), "arguments": arguments})
    return calls


# These look like Python, but a name may be `from` or have a hyphen, and the template writes values as JSON.
_OLMO_FUNCTION = re.compile(r"([\w.-]+)\(\s*")
_OLMO_ARGUMENT = re.compile(r"([\w.$-]+)\s*=")
_OLMO_VALUE_END = re.compile(r"\s*(?:,\s*(?=[\w.$-]+\s*=|\))|(?=\)))")


def _olmo_value(text: str, at: int) -> tuple[Any, int]:
    """A JSON or Python value, and where the next argument or the closing bracket is."""
    with contextlib.suppress(ValueError):
        value, end = _json_at(text, at)
        if separator := _OLMO_VALUE_END.match(text, end):
            return value, separator.end()
    for separator in _OLMO_VALUE_END.finditer(text, at):
        with contextlib.suppress(ValueError, SyntaxError, MemoryError):
            [value] = ast.literal_eval(f"[{text[at : separator.start()]}]")  # `x=1, 2` is not a tuple
            return value, separator.end()
    raise ValueError("its arguments must be plain values")


def _olmo_calls(text: str, opening: re.Match[str]) -> Calls:
    calls = []
    end = _after_space(text, opening.end())
    while function := _OLMO_FUNCTION.match(text, end):
        arguments = {}
        end = function.end()
        while argument := _OLMO_ARGUMENT.match(text, end):
            arguments[argument[1]], end = _olmo_value(text, argument.end())
        if not text.startswith(")", end):
            raise ValueError("it must call a tool with named arguments")
        calls.append({"name": function[1], "arguments": arguments})
        end = _after_space(text, end + 1)
    return calls, _after_tag("</function_calls>", text, end)


_MISTRAL_NAME = re.compile(r"\s*([^\s\[{]+)\s*(?:\[CALL_ID\]\s*(\w*)\s*)?(?:\[ARGS\]|(?=\{))")


def _mistral_calls(text: str, opening: re.Match[str]) -> Calls:
    """Newer models write `name[ARGS]{...}`, and older ones a JSON list."""
    if name := _MISTRAL_NAME.match(text, opening.end()):
        arguments, end = _json_at(text, name.end())
        return [{"name": name[1], "arguments": arguments, "id": name[2]}], end
    calls, end = _json_at(text, opening.end())
    return calls if isinstance(calls, list) else [calls], end


@dataclass(frozen=True)
class CallForm:
    opening: str
    """A pattern for where a call starts."""
    read_calls: Callable[[str, re.Match[str]], Calls]
    values_are_text: bool = False
    """Whether the form has no quotes, so that only the schema tells 3 from the text "3"."""
    strips_content: bool = True
    thoughts_are_content: bool = False
    thought_tags: tuple[str, ...] = ("<think>",)

    def read(self, text: str, before: str) -> Message:
        """`before` is the text up to the turn. A malformed call raises a `ValueError`.

        As in TRL, the content is the last stretch of text between thoughts and calls.
        """
        text = _begun_part(before) + text
        marks = re.compile(f"(?P<thought>{'|'.join(map(re.escape, self.thought_tags))})|{self.opening}")
        content = ""
        thought = ""
        calls: list[Any] = []
        start = 0
        end = 0
        while mark := marks.search(text, end):
            found: list[Any] = []
            if mark["thought"]:
                inside, closing, _ = text[mark.end() :].partition(_THOUGHTS[mark[0]])
                end = _after_space(text, mark.end() + len(inside) + len(closing))
                if self.thoughts_are_content:
                    continue
                thought = inside.strip()
            else:
                found, end = self.read_calls(text, mark)
                if not found:
                    continue
            calls += found
            content = text[start : mark.start()] or content
            start = end
        content = text[start:] or content
        message = {"content": content.strip() if self.strips_content else content, "tool_calls": calls}
        return {"reasoning_content": thought} | message if thought else message


def read_thought(text: str, before: str, template: str) -> Message | None:
    """Splits a turn that begins with a thought. Tags that the chat template does not know are plain text."""
    begun = _begun_part(before)
    for opening, closing in _THOUGHTS.items():
        is_open = opening in begun.rpartition(closing)[2]
        if (opening in template or closing in template) and (is_open or text.lstrip().startswith(opening)):
            thought, _, content = text.lstrip().removeprefix(opening).partition(closing)
            reasoning = {"reasoning_content": thought.strip()} if thought.strip() else {}
            return reasoning | {"content": content.lstrip()}
    return None


def _begun_part(before: str) -> str:
    """What the template or the row has already written of the turn, such as the start of a thought."""
    *earlier, rest = _TURN_HEADER.split(before)
    return rest if earlier else next((tag for tag in _THOUGHTS if before.rstrip().endswith(tag)), "")


HERMES = CallForm(r"\n?<tool_call>", _hermes_calls, strips_content=False)
QWEN_XML = CallForm("<tool_call>", _xml_calls, values_are_text=True)
MISTRAL = CallForm(r"\[TOOL_CALLS\]", _mistral_calls, thought_tags=tuple(_THOUGHTS))
LLAMA = CallForm(
    r'(?P<tag><\|python_tag\|>)|<function=(?P<function>[^>\n]+)>|\{\s*"(?:name|type|parameters)"\s*:'
    r"|(?P<list>\A\s*\[[\w.]+\()",
    _llama_calls,
    thoughts_are_content=True,
)
GLM = CallForm("<tool_call>", _glm_calls, values_are_text=True)
OLMO = CallForm("<function_calls>", _olmo_calls)
FORMS = HERMES, QWEN_XML, MISTRAL, LLAMA, GLM, OLMO
