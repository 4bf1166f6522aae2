"""An episode's requests become tokens, replies and segments, with real chat templates and no processes."""

import itertools
import json
from pathlib import Path

import pytest
import trl

from real_hpc.core.config import Config, GenerationConfig
from real_hpc.core.trajectory import Trajectory
from real_hpc.data.store import Row
from real_hpc.rollout.agents.conversation import Conversation
from real_hpc.rollout.agents.exchanges import segments_of, write_messages
from real_hpc.rollout.agents.protocol import Refusal, read_request
from real_hpc.rollout.episodes import Episode
from real_hpc.rollout.tools.chat_format import ChatFormat
from tests.rollout.agents.played import TOOLS, user
from tests.support.plain_tools import character_tokenizer

CALL = '<tool_call>\n{"name": "twice", "arguments": {"x": 21}}\n</tool_call>'
# As in SmolLM3's template, the system message decides how each of the model's turns begins.
SWITCHED = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}"
    "assistant:{% if '/no_think' in messages[0].content %}<think></think>{% endif %}"
)


class Script:
    def __init__(self, template):
        if "{" not in template:
            template = (Path(trl.__file__).with_name("chat_templates") / f"{template}.jinja").read_text()
        self.tokenizer = character_tokenizer(template, ["<|im_end|>", "<|im_start|>"], ())
        config = Config(context_length=4000, generation=GenerationConfig(1000))
        episode = Episode(Trajectory(), None, Row([0], [], 1, "", "", {}), {}, 0, "a row")
        self.conversation = Conversation(config, ChatFormat(self.tokenizer, [0]), episode)

    def ask(self, messages, text, **options):
        """Returns the request's exchange, in which the model has said `text`."""
        request = read_request(json.dumps({"messages": messages, **options}).encode())
        [exchange] = self.conversation.ask(request)
        ids = [*self.tokenizer.encode(text), 0]
        exchange.reply.extend(ids, [0.0] * len(ids), 0)
        self.conversation.answer(exchange, request, has_stopped=True)
        return exchange

    def trajectory(self):
        trajectory = Trajectory()
        write_messages(trajectory, segments_of(list(self.conversation.exchanges.values())))
        return trajectory


@pytest.mark.parametrize("template", ["smollm2", "qwen2_5", "qwen3_instruct_2507", SWITCHED])
def test_a_later_turn_has_the_templates_tokens(template):
    script = Script(template)
    messages = [{"role": "system", "content": "Be brief. /no_think"}, user("Hi")]
    first = script.ask(messages, "Hello")
    messages += [first.message, user("On")]
    second = script.ask(messages, "No")
    assert second.parent is first
    expected = script.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert script.tokenizer.decode(second.inserted) == expected.partition("Hello<|im_end|>")[2]


@pytest.mark.parametrize(
    ("template", "text", "content", "thought"),
    [
        ("qwen3", "<think>\nHm.\n</think>\n\n7", "7", "Hm."),
        ("qwen3", "<think>\n\n</think>\n\n7", "7", None),
        ("qwen3", "<think>\nHm.", "", "Hm."),
        ("qwen3", f"<think>\nHm.\n</think>\n\n{CALL}", CALL, "Hm."),
        ("qwen3_5_think", "Hm.\n</think>\n\n7", "7", "Hm."),
        ("qwen3_5_think", "\n</think>\n\n7", "7", None),
        ("qwen3_5_nothink", " 7", " 7", None),
        ("qwen2_5", "<think>Hm.</think><answer>7</answer>", "<think>Hm.</think><answer>7</answer>", None),
    ],
)
def test_a_thought_is_set_apart_if_the_template_knows_thoughts(template, text, content, thought):
    script = Script(template)
    first = script.ask([user("Hi")], text)
    assert (first.message["content"], first.message.get("reasoning_content")) == (content, thought)
    assert script.ask([user("Hi"), first.message, user("On")], "No").parent is first


def test_the_answer_comes_last_though_the_question_and_a_tool_have_spelled_it():
    script = Script("qwen3")
    messages = [user("Is it 41 or 42?")]
    for output in ("42", "still 42"):
        reply = script.ask(messages, f"<think>Hm.</think>{CALL}", tools=TOOLS).message
        messages += [reply | {"reasoning_content": None}, {"role": "tool", "content": output}]
    assert script.ask(messages, "<think>Hm.</think>42", tools=TOOLS).parent is None
    trajectory = script.trajectory()
    assert trajectory.opening == messages[:1]
    assert [each["content"] for each in trajectory.messages] == ["", "42", "", "still 42", "42"]


def test_a_segment_that_quotes_a_reply_comes_after_it():
    script = Script("qwen2_5")
    script.ask([user("Which of 41 and 42 is even? Think well.")], "42")
    script.ask([user("Is 42 right?")], "Yes")
    assert [each["content"] for each in script.trajectory().messages] == ["42", "Is 42 right?", "Yes"]


@pytest.mark.parametrize("order", list(itertools.permutations(range(2))))
def test_a_branch_with_a_seed_extends_its_own_spelling_of_a_reply(order):
    script = Script("qwen2_5")
    for seed in order:
        first = script.ask([user("Hi")], ("Yes", " Yes")[seed], seed=seed)
        assert script.ask([user("Hi"), first.message, user("On")], "No", seed=seed).parent is first


def test_tools_among_the_template_arguments_are_checked_too():
    with pytest.raises(Refusal, match="must have a `function`"):
        Script("qwen2_5").ask([user("Hi")], "No", chat_template_kwargs={"tools": [{}]})


def test_a_template_that_hides_the_tools_refuses_every_request_with_them():
    script = Script("smollm2")
    for _ in range(2):
        with pytest.raises(Refusal, match="data.chat_template=hermes"):
            script.ask([user("Hi")], "No", tools=TOOLS)
