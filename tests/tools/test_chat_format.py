"""Calls are read, and outputs written, as TRL does it with real chat templates."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import trl
from transformers.utils import get_json_schema
from trl.chat_template_utils import add_response_schema, get_training_chat_template, parse_response

from real_hpc.data.tokenizer_loading import read_chat_template
from real_hpc.errors import UserError
from real_hpc.tools.chat_format import ChatFormat
from tests.support.plain_tools import character_tokenizer
from tests.support.some_tools import twice

ARGUMENTS = {"tools": [get_json_schema(twice)]}
OUTPUTS = [{"role": "tool", "name": "twice", "content": text} for text in ("4", "{'error': 'no'}")]
CALL = '<tool_call>\n{"name": "twice", "arguments": {"x": 2}}\n</tool_call>'
SPECIAL = {"llama3_1": ["<|eot_id|>"]}


def tokenizer_with(name):
    file = Path(trl.__file__).with_name("chat_templates") / f"{name}.jinja"
    template = read_chat_template(name if name == "hermes" else str(file))
    tokenizer = character_tokenizer(template, SPECIAL.get(name, ["<|im_end|>", "<|im_start|>"]), ())
    tokenizer.bos_token = tokenizer.eos_token
    return tokenizer


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_instruct_2507", "llama3_1", "hermes"])
def test_a_reply_has_trls_tokens_and_closes_a_turn_that_a_stop_string_ended(name):
    tokenizer = tokenizer_with(name)
    template = get_training_chat_template(tokenizer) if name == "qwen3" else None
    trainer = SimpleNamespace(processing_class=tokenizer, _tokenizer=tokenizer, chat_template=template)
    trainer._is_vlm, trainer.chat_template_kwargs, trainer.eos_token_ids = False, {}, [0]
    expected, chat = trl.GRPOTrainer._get_tool_suffix_ids(trainer, OUTPUTS), ChatFormat(tokenizer, [0])
    assert chat.reply(OUTPUTS, 0, ARGUMENTS) == expected
    assert chat.reply(OUTPUTS, 50, ARGUMENTS) == [0, *expected]


@pytest.mark.parametrize(
    "text",
    ["Plain.", CALL, f"First.\n{CALL}\n{CALL}", f"<think>\nHm.\n</think>\n\n{CALL}", "<think>a</think>b"],
)
def test_our_hermes_parser_and_transformers_read_what_trl_reads(text):
    bare, parsing = tokenizer_with("qwen3"), add_response_schema(tokenizer_with("qwen3"))
    before, turn = bare.encode("<|im_start|>assistant\n"), bare.encode(text + "<|im_end|>")
    expected = parse_response(parsing, turn, before)
    for tokenizer in (bare, parsing):
        assert ChatFormat(tokenizer, [0]).read(turn, before, ARGUMENTS) == (expected, None)


@pytest.mark.parametrize(
    "text",
    [
        "<tool_call>{",
        '<tool_call>{"name": 3}</tool_call>',
        CALL.replace("2", "two"),
        CALL.replace("2", r'"\ud83d"'),
    ],
)
def test_a_malformed_call_is_an_error_with_either_parser(text):
    for tokenizer in (tokenizer_with("qwen3"), add_response_schema(tokenizer_with("qwen3"))):
        turn = ChatFormat(tokenizer, [0]).read(tokenizer.encode(text + "<|im_end|>"), [], ARGUMENTS)
        assert "malformed" in turn.error and turn.message == {"role": "assistant", "content": text}


def test_a_closing_tag_inside_an_argument_is_text_and_a_call_in_a_thought_is_none():
    chat = ChatFormat(tokenizer := tokenizer_with("qwen2_5"), [0])
    [call] = chat.read(tokenizer.encode(CALL.replace("2", '"</tool_call>"')), [], ARGUMENTS).calls
    assert call["arguments"] == {"x": "</tool_call>"}
    assert chat.read(tokenizer.encode(CALL.replace("2", '"</think>"')), [], ARGUMENTS).calls
    for opening, text in (
        ("", f"<think>{CALL}</think>No."),
        ("<think>\n", f"{CALL}</think>"),
        ("", f"<think>{CALL}"),
    ):
        assert not chat.read(tokenizer.encode(text), tokenizer.encode(opening), ARGUMENTS).calls


def test_a_template_is_refused_unless_its_calls_can_be_shown_and_read():
    for tokenizer in (
        *map(tokenizer_with, ("qwen2_5", "qwen3", "hermes")),
        add_response_schema(tokenizer_with("llama3_1")),
    ):
        ChatFormat(tokenizer, [0]).check(ARGUMENTS)
    for name, message in (
        ("smollm2", "leaves out the tools"),
        ("llama3_1", "add_response_schema"),
    ):
        with pytest.raises(UserError, match=message):
            ChatFormat(tokenizer_with(name), [0]).check(ARGUMENTS)
