"""The forms of OpenAI's chat completions: requests, replies, chunks and errors."""

import contextlib
import json
import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from real_hpc.data.messages import Message

MOST_BODY_BYTES = 16 * 2**20
MOST_CHOICES = 128
MODELS = {"object": "list", "data": [{"id": "policy", "object": "model", "created": 0, "owned_by": "you"}]}
"""An agent that was written for a server of its own often asks that for the model's name."""
_Positive = Annotated[int, Meta(ge=1)]
_StopString = Annotated[str, Meta(min_length=1, max_length=256)]


class Refusal(Exception):
    """An error that the agent gets, in the API's form. The run goes on."""

    def __init__(self, message: str, code: str = "invalid_request", status: int = 400) -> None:
        super().__init__(message)
        self.status = status
        self.body = {
            "error": {"message": message, "type": "invalid_request_error", "param": None, "code": code}
        }


def full_context(tokens: int, cause: str) -> Refusal:
    """Clients recognise this error by its code, or by its first words."""
    return Refusal(
        f"This model's maximum context length is {tokens} tokens. {cause}", "context_length_exceeded"
    )


class _Part(Struct):
    type: Literal["text"]
    text: str


class _CalledFunction(Struct):
    name: str
    arguments: str | dict[str, Any] = "{}"


class _Call(Struct):
    function: _CalledFunction
    id: str | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    name: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _StreamOptions(Struct):
    include_usage: bool | None = None


class ChatRequest(Struct):
    """Any other field is ignored, and so is every setting that would change the sampled distribution."""

    messages: Annotated[list[_Message], Meta(min_length=1)]
    model: str | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    stop: _StopString | Annotated[list[_StopString], Meta(max_length=64)] | None = None
    max_tokens: _Positive | None = None
    max_completion_tokens: _Positive | None = None
    n: Annotated[int, Meta(ge=1, le=MOST_CHOICES)] | None = None
    seed: int | None = None
    logprobs: bool | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def template_arguments(self) -> dict[str, Any]:
        return (self.chat_template_kwargs or {}) | ({"tools": self.tools} if self.tools else {})

    @property
    def takes_calls(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"

    def chat(self) -> list[Message]:
        """The messages as chat templates take them, which is also how reward functions get them."""
        tool_names: dict[str | None, str] = {}
        chat = []
        for given in self.messages:
            content = given.content or ""
            message: Message = {
                "role": "system" if given.role == "developer" else given.role,
                "content": content if isinstance(content, str) else "".join(part.text for part in content),
            }
            if given.role == "tool":
                message["name"] = given.name or tool_names.get(given.tool_call_id, "unknown")
                message["tool_call_id"] = given.tool_call_id
            if thought := given.reasoning_content or given.reasoning:
                message["reasoning_content"] = thought
            if given.tool_calls:
                message["tool_calls"] = list(map(_template_call, given.tool_calls))
                tool_names |= {call.id: call.function.name for call in given.tool_calls}
            chat.append(message)
        return chat


def _template_call(call: _Call) -> dict[str, Any]:
    arguments = call.function.arguments
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return {
        "type": "function",
        "id": call.id,
        "function": {"name": call.function.name, "arguments": arguments},
    }


_DECODER = msgspec.json.Decoder(ChatRequest)


def read_request(body: bytes) -> ChatRequest:
    try:
        request = _DECODER.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Refusal(f"The body is not a chat completion request with text messages: {error}") from None
    tools = request.template_arguments.get("tools", [])
    if not (isinstance(tools, list) and all(map(_has_a_name, tools))):
        raise Refusal("Each of the tools must have a `function` with a `name`.")
    return request


def _has_a_name(tool: Any) -> bool:
    function = tool.get("function") if isinstance(tool, dict) else None
    return isinstance(function, dict) and isinstance(function.get("name"), str)


class Answer(NamedTuple):
    """One sampled reply."""

    name: str
    """A hexadecimal digest that no other reply has. Timing does not change it."""
    message: Message
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int
    logprobs: list[tuple[str, float]] | None = None
    """Each token's text and log-probability, if the request asks for them."""


def _api_message(answer: Answer) -> Message:
    message = answer.message
    calls = [
        {
            "id": f"{answer.name[:6]}{at:03}",  # Mistral's templates need nine letters or digits.
            "type": "function",
            "function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])},
        }
        for at, call in enumerate(message.get("tool_calls", []))
    ]
    result: Message = {"role": "assistant", "content": message["content"]}
    if calls:
        result |= {"content": message["content"] or None, "tool_calls": calls}
    if message.get("reasoning_content"):
        result["reasoning_content"] = message["reasoning_content"]
    return result


def _api_logprobs(answer: Answer) -> dict[str, Any] | None:
    if answer.logprobs is None:
        return None
    tokens: list[dict[str, Any]] = [
        {"token": text, "logprob": value, "bytes": None, "top_logprobs": []}
        for text, value in answer.logprobs
    ]
    return {"content": tokens}


def _header(request: ChatRequest, answers: list[Answer], kind: str) -> dict[str, Any]:
    return {
        "id": f"chatcmpl-{answers[0].name}",
        "object": kind,
        "created": int(time.time()),
        "model": request.model or "policy",
    }


def _usage(answers: list[Answer]) -> dict[str, int]:
    prompt = answers[0].prompt_tokens
    sampled = sum(answer.completion_tokens for answer in answers)
    return {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled}


def completion(request: ChatRequest, answers: list[Answer]) -> bytes:
    choices = [
        {
            "index": index,
            "message": _api_message(answer),
            "finish_reason": answer.finish_reason,
            "logprobs": _api_logprobs(answer),
        }
        for index, answer in enumerate(answers)
    ]
    header = _header(request, answers, "chat.completion")
    return msgspec.json.encode(header | {"choices": choices, "usage": _usage(answers)})


def event_stream(request: ChatRequest, answers: list[Answer]) -> bytes:
    header = _header(request, answers, "chat.completion.chunk")
    events = [msgspec.json.encode(header | chunk) for chunk in _chunks(request, answers)]
    return b"".join(b"data: " + event + b"\n\n" for event in [*events, b"[DONE]"])


def _chunks(request: ChatRequest, answers: list[Answer]) -> Iterator[dict[str, Any]]:
    """An engine reports whole turns, so one chunk has the whole message."""
    for index, answer in enumerate(answers):
        delta = _api_message(answer)
        for at, call in enumerate(delta.get("tool_calls", [])):
            call["index"] = at
        choice = {"index": index, "delta": delta, "finish_reason": None, "logprobs": _api_logprobs(answer)}
        yield {"choices": [choice]}
        yield {"choices": [{"index": index, "delta": {}, "finish_reason": answer.finish_reason}]}
    if request.stream_options and request.stream_options.include_usage:
        yield {"choices": [], "usage": _usage(answers)}
