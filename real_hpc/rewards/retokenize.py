"""Tokenizes a prompt and its response for a reward model. Truncation keeps the response."""

from typing import Any

from real_hpc.data.chats import render
from real_hpc.data.tokenizing import encode


def retokenize(
    tokenizer: Any, prompt: Any, text: str, arguments: dict[str, Any], *, close: bool, max_tokens: int
) -> list[int]:
    """`close` ends a plain text with the end token. A long text is truncated from the left."""
    if isinstance(prompt, list) and tokenizer.chat_template:
        chat = render(
            tokenizer, [*prompt, {"role": "assistant", "content": text}], arguments, to_be_continued=False
        )
        return encode(tokenizer, [(chat, False)])[0][-max_tokens:]
    if isinstance(prompt, list):
        prompt = "".join(f"{message.get('content', '')}\n" for message in prompt)
    tokenizer.truncation_side = "left"
    ids = tokenizer(prompt + text, truncation=True, max_length=max_tokens)["input_ids"]
    end = tokenizer.eos_token_id
    if end is not None and (close or not ids) and ids[-1:] != [end]:
        ids = [*ids, end][-max_tokens:]
    return ids
