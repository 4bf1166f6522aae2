"""Tokenizes a prompt and its response for a reward model. Truncation keeps the response."""

from typing import Any

from real_hpc.data.chats import render
from real_hpc.data.messages import Message
from real_hpc.data.tokenizing import encode


def retokenize(
    tokenizer: Any,
    prompt: Any,
    text: str,
    arguments: dict[str, Any],
    *,
    close: bool,
    max_tokens: int,
    turns: list[Message] | None = None,
) -> list[int]:
    """`close` ends a plain text with the end token. A long text is truncated from the left.

    A response's `turns` replace its text if the template knows tool calls. Otherwise all of it is one reply.
    """
    if isinstance(prompt, list) and tokenizer.chat_template:
        if not (turns and "tool_calls" in str(tokenizer.chat_template)):
            turns = [{"role": "assistant", "content": text}]
        chat = render(tokenizer, prompt + turns, arguments, to_be_continued=False)
        return encode(tokenizer, [(chat, False)])[0][-max_tokens:]
    if isinstance(prompt, list):
        prompt = "".join(f"{message.get('content', '')}\n" for message in prompt)
    tokenizer.truncation_side = "left"
    ids = tokenizer(prompt + text, truncation=True, max_length=max_tokens)["input_ids"]
    end = tokenizer.eos_token_id
    if end is not None and (close or not ids) and ids[-1:] != [end]:
        ids = [*ids, end][-max_tokens:]
    return ids
