"""Loads tokenizers, and turns examples into token ids."""

import os
from pathlib import Path
from typing import Any

import jinja2

from real_hpc.data.examples import BadRow, Example, Text
from real_hpc.errors import UserError

_BYTE_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def load_tokenizer(folder: Path | str) -> Any:
    from transformers import AutoTokenizer

    # Transformers would make up an empty tokenizer for a folder without one.
    if not any(
        (Path(folder) / name).exists()
        for name in ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
    ):
        raise UserError(f"{folder} has no tokenizer files; save the tokenizer there with save_pretrained")
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(f"cannot load the tokenizer in {folder}: {str(error).splitlines()[0]}") from None


def byte_tokenizer() -> Any:
    """One token per byte, plus an end token, for models with random weights."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|end|>", chat_template=_BYTE_TEMPLATE
    )


def render(tokenizer: Any, text: Text, *, to_be_continued: bool) -> str:
    if isinstance(text, str) or not text:
        return text or ""
    if tokenizer.chat_template is None:
        raise BadRow(
            "the row is a chat, and the tokenizer has no chat template; "
            "set data.chat_template to a Jinja file"
        )
    begun = text[-1]["role"] == "assistant"
    try:
        return tokenizer.apply_chat_template(
            text,
            tokenize=False,
            add_generation_prompt=to_be_continued and not begun,
            continue_final_message=to_be_continued and begun,
        )
    except (jinja2.TemplateError, ValueError, TypeError) as error:
        raise BadRow(f"the chat template rejects the row: {error}") from None


def render_example(tokenizer: Any, example: Example) -> list[tuple[str, bool]]:
    """The prompt, then the prompt with each response. The flag asks for the tokenizer's special tokens."""
    texts = [render(tokenizer, example.prompt, to_be_continued=True)]
    texts += [
        render(tokenizer, example.prompt + response, to_be_continued=False) for response in example.responses
    ]
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:
        raise BadRow("the text contains half of a surrogate pair, which is not valid Unicode") from None
    # A template writes its own special tokens, and some people write the first one by hand.
    plain, start = isinstance(example.prompt, str), tokenizer.bos_token
    return [(text, plain and not (start and text.startswith(start))) for text in texts]


def encode(tokenizer: Any, texts: list[tuple[str, bool]]) -> list[list[int]]:
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    encoded = {
        flag: iter(
            backend.encode_batch_fast(
                [text for text, special in texts if special == flag], add_special_tokens=flag
            )
        )
        for flag in (False, True)
    }
    return [next(encoded[special]).ids for _, special in texts]


def split_ids(tokenizer: Any, example: Example, ids: list[list[int]]) -> tuple[list[int], list[list[int]]]:
    """Split whole sequences where the prompt ends. A token that spans the boundary goes to the response."""
    prompt, *wholes = ids
    end = tokenizer.eos_token_id
    if not wholes:
        # Some tokenizers append the end token to every text, but a prompt must not end with it.
        closed = (
            isinstance(example.prompt, str)
            and prompt[-1:] == [end]
            and not example.prompt.endswith(tokenizer.eos_token)
        )
        return prompt[:-1] if closed else prompt, []
    if isinstance(example.prompt, str) and end is not None:
        wholes = [whole if whole[-1:] == [end] else [*whole, end] for whole in wholes]
    cut = min(len(os.path.commonprefix([prompt, *wholes])), min(map(len, wholes)) - 1)
    if cut <= 0:
        # Something must come before the first token that is predicted.
        if len({tuple(whole[:1]) for whole in wholes}) > 1 or min(map(len, wholes)) < 2:
            wholes = [
                [end if tokenizer.bos_token_id is None else tokenizer.bos_token_id, *whole]
                for whole in wholes
            ]
        cut = 1
    return wholes[0][:cut], [whole[cut:] for whole in wholes]
