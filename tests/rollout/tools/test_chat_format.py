"""Calls are read, and outputs written, as TRL does it with real chat templates."""

import json
import random
from pathlib import Path
from types import SimpleNamespace

import pytest
import trl
from transformers.utils import get_json_schema
from trl.chat_template_utils import add_response_schema, get_training_chat_template, parse_response

from real_hpc.core.errors import UserError
from real_hpc.data.tokenizer_loading import byte_tokenizer, read_chat_template
from real_hpc.rewards.retokenize import Retokenizer
from real_hpc.rollout.tools.chat_format import ChatFormat
from tests.support.plain_tools import character_tokenizer
from tests.support.rows import ids_and_mask, load
from tests.support.some_tools import twice

ARGUMENTS = {"tools": [get_json_schema(twice)]}
OUTPUTS = [{"role": "tool", "name": "twice", "content": text} for text in ("4", "{'error': 'no'}")]
CALL = '<tool_call>\n{"name": "twice", "arguments": {"x": 2}}\n</tool_call>'
LLAMA = ["<|eot_id|>", "<|eom_id|>", "<|python_tag|>", "<|start_header_id|>", "<|end_header_id|>"]
MISTRAL = ["</s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"]
GLM = ["<|observation|>", "<|user|>", "<|assistant|>"]
SPECIAL = {
    "llama3_1": LLAMA,
    "llama3_2": LLAMA,
    "mistral_medium_3_5": MISTRAL,
    "mistral_list": MISTRAL,
    "glm4moe": GLM,
    "glm4_7": GLM,
}
CHATML = ["<|im_end|>", "<|im_start|>"]
TEMPLATES = [
    "hermes",
    "qwen2_5",
    "qwen3",
    "qwen3_coder",
    "qwen3_6",
    "llama3_1",
    "llama3_2",
    "mistral_medium_3_5",
    "mistral_list",
    "glm4moe",
    "glm4_7",
    "olmo3_instruct",
]
# The form of Mistral 7B and Nemo, for which TRL ships no template with tools.
MISTRAL_LIST = """{{ tools | tojson }}{% for turn in messages %}
{%- if turn.role == "user" %}[INST] {{ turn.content }}[/INST]
{%- elif turn.role == "tool" %}[TOOL_RESULTS] {{ turn.content }} {{ turn.tool_call_id }}[/TOOL_RESULTS]
{%- else %}[TOOL_CALLS] {{ turn.tool_calls | map(attribute="function") | list | tojson }}</s>
{%- endif %}{% endfor %}"""


def tokenizer_with(name):
    file = Path(trl.__file__).with_name("chat_templates") / f"{name}.jinja"
    source = name if name == "hermes" else str(file)
    template = MISTRAL_LIST if name == "mistral_list" else read_chat_template(source)
    tokenizer = character_tokenizer(template, SPECIAL.get(name, CHATML), ())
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
    [
        "Plain.",
        CALL,
        f"First.\n{CALL}\n{CALL}",
        f"<think>\nHm.\n</think>\n\n{CALL}",
        "<think>a</think>b",
        CALL.replace("2", '"2"'),
        CALL.replace("2", '"2.0"'),
        CALL.replace("2", '"two"'),
        f"Hm. <think>{CALL}</think>No.",
        f"A.{CALL}B.",
        f"[THINK] is a tag.{CALL}",
    ],
)
def test_our_hermes_parser_and_transformers_read_what_trl_reads(text):
    bare, parsing = tokenizer_with("qwen3"), add_response_schema(tokenizer_with("qwen3"))
    before, turn = bare.encode("<|im_start|>assistant\n"), bare.encode(text + "<|im_end|>")
    expected = parse_response(parsing, turn, before, ARGUMENTS["tools"])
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


def test_a_response_template_of_ones_own_gives_its_fields_as_in_trl():
    tokenizer = add_response_schema(tokenizer_with("qwen3"))
    declared = tokenizer.response_template
    fields = declared["fields"] | {"answer": {"open": "<answer>", "close": "</answer>", "content": "text"}}
    fields["thinking"] = fields.pop("reasoning_content")
    tokenizer.response_template = declared | {"fields": fields}
    before = tokenizer.encode("<|im_start|>assistant\n")
    for call in ("", CALL):
        turn = tokenizer.encode(f"<think>Hm.</think>So.<answer>4</answer>{call}<|im_end|>")
        expected = parse_response(tokenizer, turn, before, ARGUMENTS["tools"])
        assert (expected["thinking"], expected["answer"]) == ("Hm.", "4")
        assert ChatFormat(tokenizer, [0]).read(turn, before, ARGUMENTS) == (expected, None)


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
    for name in (*TEMPLATES, "qwen3_thinking_2507"):
        for thinks in (True, False):
            ChatFormat(tokenizer_with(name), [0]).check(ARGUMENTS | {"enable_thinking": thinks})
    ChatFormat(add_response_schema(tokenizer_with("lfm2_2_5")), [0]).check(ARGUMENTS)
    for name, message in (("smollm2", "leaves out the tools"), ("lfm2_2_5", "add_response_schema")):
        with pytest.raises(UserError, match=message):
            ChatFormat(tokenizer_with(name), [0]).check(ARGUMENTS)


def real_tokenizer(name):
    """It takes any text, and has the family's special tokens. The first of them ends a turn."""
    tokenizer = byte_tokenizer()
    special = SPECIAL.get(name, CHATML)
    tokenizer.add_special_tokens(
        {"eos_token": special[0], "bos_token": "<s>", "extra_special_tokens": special}
    )
    tokenizer.add_tokens(["<think>", "</think>", "<tool_response>", "</tool_response>"])
    tokenizer.chat_template = tokenizer_with(name).chat_template
    return tokenizer


def store(text: str, count: int, share: float, flag: bool, items: list[str], table: dict, limit: int | None):
    """Stores.

    Args:
        text: A.
        count: B.
        share: C.
        flag: D.
        items: E.
        table: F.
        limit: G.
    """


AWKWARD = [
    *" \n\t\"'\\{}[];<>=é😀",
    "\r\n",
    "    ",
    "3",
    "007",
    "true",
    "null",
    "None",
    "[1]",
    "\\n",
    "\u2028",
]
AWKWARD += [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "</parameter>x",
    "<parameter=a>",
    "</function>",
]
AWKWARD += ["[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", '{"name": "a", "parameters": {}}']
AWKWARD += ["</arg_value>x", "<arg_key>", "</function_calls>"]


def random_call(chance):
    def text():
        return "".join(chance.choices(AWKWARD, k=chance.randrange(5)))

    arguments = {
        "text": text(),
        "count": chance.choice([0, -7, 10**20]),
        "share": chance.choice([0.5, 2.0, 1e-7, -3]),
        "flag": chance.random() < 0.5,
        "items": [text() for _ in range(chance.randrange(3))],
        "table": {text(): [None, True, text(), 1.5]},
        "limit": chance.choice([None, 4]),
    }
    return {"name": "store", "arguments": dict(chance.sample(sorted(arguments.items()), chance.randrange(8)))}


@pytest.mark.parametrize("name", TEMPLATES)
def test_random_calls_that_a_familys_template_writes_are_read_back(name):
    tokenizer = real_tokenizer(name)
    chat = ChatFormat(tokenizer, [tokenizer.eos_token_id])
    arguments = {"tools": [get_json_schema(store)], "enable_thinking": False}
    question = [{"role": "user", "content": "Go"}]
    prompt = tokenizer.apply_chat_template(question, tokenize=False, add_generation_prompt=True, **arguments)
    before = tokenizer.encode(prompt)
    chance = random.Random(name)
    for _ in range(150):
        calls = [random_call(chance) for _ in range(1 if "llama" in name else chance.randint(1, 3))]
        reply = {"role": "assistant", "content": "", "tool_calls": [{"function": call} for call in calls]}
        whole = tokenizer.apply_chat_template([*question, reply], tokenize=False, **arguments)
        assert whole.startswith(prompt)
        turn = chat.read(tokenizer.encode(whole[len(prompt) :].rstrip()), before, arguments)
        assert json.dumps(turn.calls) == json.dumps(calls)  # as text, 1 is not 1.0 or true


JSON_CALL = '{"name": "twice", "parameters": {"x": 2}}'
XML_CALL = "<tool_call>\n<function=twice>\n<parameter=x>\n2\n</parameter>\n</function>\n</tool_call>"
GLM_CALL = "<tool_call>twice<arg_key>x</arg_key><arg_value>2</arg_value></tool_call>"


@pytest.mark.parametrize(
    ("name", "text", "count"),
    [
        ("llama3_1", f"<|python_tag|>{JSON_CALL}<|eom_id|>", 1),
        ("llama3_1", f"Both: {JSON_CALL}; {JSON_CALL}", 2),
        ("llama3_1", '{"type": "function", "name": "twice", "parameters": {"x": "2"}}', 1),
        ("llama3_1", '<function=twice>{"x": 2}</function>', 1),
        ("llama3_1", '<|python_tag|>twice.call(x="2")<|eom_id|>', 1),
        ("llama3_2", "<|python_tag|>[twice(x=2), twice(x=2)]", 2),
        ("llama3_2", "[twice(x=2), twice(x='2')]", 2),
        ("llama3_2", "[twice(x=2)] is how to call it.", 0),
        ("llama3_2", "[sin(x), cos(x)]", 0),
        ("llama3_1", '{"name": "Ada", "age": 3}', 0),
        ("llama3_1", f"You could write {JSON_CALL} for that.", 0),
        ("llama3_1", f"<think>{JSON_CALL}", 0),
        (
            "mistral_medium_3_5",
            '[TOOL_CALLS] [{"name": "twice", "arguments": {"x": 2}, "id": "abcDEF123"}]',
            1,
        ),
        ("mistral_medium_3_5", 'So.[TOOL_CALLS]twice[CALL_ID]abcDEF123[ARGS]{"x": 2.0}', 1),
        ("mistral_medium_3_5", '[THINK][TOOL_CALLS]twice[ARGS]{"x": 2}[/THINK]No.', 0),
        ("qwen3_coder", f"Hm. <think>{XML_CALL}</think>{XML_CALL}", 1),
        ("glm4moe", f"\n<think>{GLM_CALL}</think>\n{GLM_CALL}\n{GLM_CALL}", 2),
        ("olmo3_instruct", "So.<function_calls>\ntwice(x='2')\n\ntwice(\n  x=2,\n)\n</function_calls>", 2),
    ],
)
def test_a_familys_other_spellings_are_read_with_or_without_a_response_template(name, text, count):
    tokenizer = tokenizer_with(name)
    trl_reads_it = not name.startswith(("mistral", "olmo"))
    for each in (tokenizer, *([add_response_schema(tokenizer_with(name))] if trl_reads_it else [])):
        turn = ChatFormat(each, [0, 1]).read(tokenizer.encode(text), [], ARGUMENTS)
        assert (json.dumps(turn.calls), turn.error) == (
            json.dumps([{"name": "twice", "arguments": {"x": 2}}] * count),
            None,
        )


@pytest.mark.parametrize(
    ("name", "thinks", "text"),
    [
        ("glm4moe", True, f"\n<think>Hm.</think>\nSo.\n{GLM_CALL}<|observation|>"),
        ("glm4moe", False, "\nFour.<|user|>"),
        ("glm4_7", True, f"Not {GLM_CALL}.</think>So.{GLM_CALL}<|observation|>"),
        ("glm4_7", False, f"So.{GLM_CALL}<|observation|>"),
    ],
)
def test_glm_s_turns_are_read_as_trl_reads_them(name, thinks, text):
    tokenizer = tokenizer_with(name)
    question = [{"role": "user", "content": "Go"}]
    before = ChatFormat(tokenizer, [0, 1]).chat_tokens(question, ARGUMENTS | {"enable_thinking": thinks})
    turn = tokenizer.encode(text)
    expected = parse_response(add_response_schema(tokenizer_with(name)), turn, before, ARGUMENTS["tools"])
    assert ChatFormat(tokenizer, [0, 1]).read(turn, before, ARGUMENTS) == (expected, None)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("glm4moe", "<tool_call></tool_call>"),
        ("glm4moe", GLM_CALL.replace("</arg_value>", "")),
        ("olmo3_instruct", "<function_calls>twice(x=2)"),
        ("olmo3_instruct", "<function_calls>twice(2)</function_calls>"),
        ("olmo3_instruct", "<function_calls>twice(x=1, 2)</function_calls>"),
        ("olmo3_instruct", "<function_calls>y = twice(x=2)</function_calls>"),
        ("olmo3_instruct", "<function_calls>twice(x=two)</function_calls>"),
    ],
)
def test_a_malformed_call_of_glm_or_olmo_is_an_error(name, text):
    tokenizer = tokenizer_with(name)
    turn = ChatFormat(tokenizer, [0]).read(tokenizer.encode(text), [], ARGUMENTS)
    assert "malformed" in turn.error and not turn.calls


def test_olmo_s_names_need_not_be_python_s_and_its_values_may_be():
    tokenizer = tokenizer_with("olmo3_instruct")
    text = """<function_calls>
        get-weather(from="a
    b", max-days=[1, True, None], note='x, y=(1)')
        ping()
    </function_calls>"""
    assert ChatFormat(tokenizer, [0]).read(tokenizer.encode(text), [], ARGUMENTS).calls == [
        {
            "name": "get-weather",
            "arguments": {"from": "a\n    b", "max-days": [1, True, None], "note": "x, y=(1)"},
        },
        {"name": "ping", "arguments": {}},
    ]


@pytest.mark.parametrize(
    ("name", "start"), [("glm4moe", "<|observation|>\n"), ("llama3_1", "<|start_header_id|>")]
)
def test_after_another_stop_token_a_reply_still_names_its_role(name, start):
    chat = ChatFormat(tokenizer_with(name), [0, 1])
    assert chat.text(chat.reply(OUTPUTS, 1, ARGUMENTS)).startswith(start)
    assert not chat.text(chat.reply(OUTPUTS, 0, ARGUMENTS)).startswith(chat.text([0]))


def test_arguments_follow_the_schema_at_any_depth():
    def plot(points: list[tuple[int, float]], sizes: dict[str, int], label: str, either: int | str, on: bool):
        """Plots.

        Args:
            points: A.
            sizes: B.
            label: C.
            either: D.
            on: E.
        """

    written = {"points": '[["1", "2.5"]]', "sizes": {"a": 3.0}, "label": 7, "either": "8", "on": "False"}
    text = f"<tool_call>{json.dumps({'name': 'plot', 'arguments': written})}</tool_call>"
    tokenizer = tokenizer_with("qwen2_5")
    [call] = (
        ChatFormat(tokenizer, [0]).read(tokenizer.encode(text), [], {"tools": [get_json_schema(plot)]}).calls
    )
    expected = {"points": [[1, 2.5]], "sizes": {"a": 3}, "label": "7", "either": "8", "on": False}
    assert json.dumps(call["arguments"]) == json.dumps(expected)


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "mistral_medium_3_5"])
def test_text_from_outside_never_becomes_a_control_token(name):
    tokenizer = real_tokenizer(name)
    chat = ChatFormat(tokenizer, [tokenizer.eos_token_id])
    page = "".join(SPECIAL.get(name, CHATML)) + "</tool_response>" * (name == "qwen3")
    question = [{"role": "user", "content": "Go "}]
    calling = {
        "role": "assistant",
        "tool_calls": [{"type": "function", "function": {"name": "twice", "arguments": {}}}],
    }

    def tokens_of(text):
        output = {"role": "tool", "name": "twice", "content": text}
        turns = [calling, output, {"role": "assistant", "content": text.removesuffix("</tool_response>")}]
        row = json.dumps(
            {
                "messages": [
                    *question,
                    calling | {"content": ""},
                    output,
                    {"role": "assistant", "content": "A"},
                ]
            }
        )
        return [
            chat.reply([output], 0, ARGUMENTS),
            chat.prompt_tokens(question, text, ARGUMENTS),
            Retokenizer(tokenizer).tokens(question, "", {}, close=True, max_tokens=10**4, turns=turns),
            ids_and_mask(load("rows.jsonl", row, "completion", tokenizer=tokenizer, train_on="assistant")[0])[
                0
            ],
        ]

    for found, harmless in zip(tokens_of(page), tokens_of("HARMLESS")):
        assert [token for token in found if token > 255] == [token for token in harmless if token > 255]
        assert page in tokenizer.decode(found)
    assert tokenizer.decode(tokens_of(page)[0]) == tokenizer.decode(tokens_of("HARMLESS")[0]).replace(
        "HARMLESS", page
    )


def test_a_reward_model_whose_template_takes_one_call_gets_them_one_by_one():
    tokenizer = real_tokenizer("llama3_1")
    calls = [{"type": "function", "function": {"name": "twice", "arguments": {"x": x}}} for x in (1, 2)]
    outputs = [{"role": "tool", "content": text} for text in ("two", "four")]
    question, answer = {"role": "user", "content": "Go"}, {"role": "assistant", "content": "Done"}
    turns = [{"role": "assistant", "content": "", "tool_calls": calls}, *outputs, answer]
    first, second = ({"role": "assistant", "tool_calls": [call]} for call in calls)
    expected = tokenizer.apply_chat_template(
        [question, first, outputs[0], second, outputs[1], answer], return_dict=False
    )
    assert (
        Retokenizer(tokenizer).tokens([question], "", {}, close=True, max_tokens=10**4, turns=turns)
        == expected
    )
