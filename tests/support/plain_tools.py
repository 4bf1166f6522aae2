"""A random model that calls tools, and multi-turn training on it as a plain loop.

Each call is one token of its vocabulary, so the loop needs no parser. It writes the replies out by hand.
"""

import asyncio
import copy
import json
import math
import string

import torch
import transformers
from tokenizers import Tokenizer, decoders, models

from tests.support import some_tools
from tests.support.models import save_model
from tests.support.plain import Plain
from tests.support.plain_queue import PlainQueue
from tests.support.runs import tiny

ENDS = ["<|im_end|>", *(f"<|end{number}|>" for number in range(15))]
CALLS = {
    f"<tool_call>{json.dumps({'name': name, 'arguments': {'x': x}})}</tool_call>": (name, x)
    for name, values in {"twice": range(5), "invert": range(4), "add": range(12), "zip": [0]}.items()
    for x in values
}
MALFORMED = "<tool_call>[]</tool_call>"
PIECES = [*ENDS, *string.printable[:97], *CALLS, MALFORMED]
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)


def character_tokenizer(template=TEMPLATE, special=ENDS, whole=(*CALLS, MALFORMED)):
    pieces = [*special, *string.printable[:97], *whole]
    tokenizer = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(list(special))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=special[0], chat_template=template
    )


def save_tool_assets(root, family="llama"):
    sizes = {
        "vocab_size": len(PIECES),
        "max_position_embeddings": 256,
        "eos_token_id": 0,
        "num_hidden_layers": 3,
    }
    for seed, name in enumerate(("actor", "critic", "reward")):
        save_model(root / name, family, score=name != "actor", seed=seed, fused=True, **sizes)
        character_tokenizer().save_pretrained(root / name)
    (root / "actor/generation_config.json").write_text(json.dumps({"eos_token_id": list(range(len(ENDS)))}))
    rows = [{"prompt": f"Task {number}", "number": number} for number in range(8)]
    (root / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return root


def with_tools(assets, algorithm, *more):
    file = some_tools.__file__
    tools = [f"tools.functions={file}:FUNCTIONS", f"tools.environment={file}:Tally", "tools.workers=2"]
    reward = ["reward.path=null", f"reward.function={file}:judge", "reward.workers=1", "reward.trial=false"]
    sizes = ["batch_size=3", "algorithm.group_size=3", "context_length=160", "generation.max_new_tokens=110"]
    saves = ["checkpoint.every=1", "checkpoint.keep=4", "tools.max_turns=2", "tools.trial=false"]
    return [*tiny(assets, algorithm), *tools, *reward, *sizes, *saves, *more]


class Response(list):
    def __init__(self, number):
        super().__init__()
        self.mask, self.turn, self.turns, self.outputs, self.ended = [], [], 0, [], False
        self.environment = some_tools.Tally()
        self.environment.reset(number)


def output_of(name, x, environment):
    try:
        if name == "zip":
            raise LookupError("Tool zip not found.")
        if name == "invert":
            return str(asyncio.run(some_tools.invert(x)))
        return str(environment.add(x) if name == "add" else some_tools.twice(x))
    except Exception as error:
        return str({"error": str(error)})


class WithTools:
    """Every value per token covers only the sampled tokens, so the algorithms need not know of a mask."""

    def __init__(self, assets, config):
        super().__init__(assets, config)
        self.encode = character_tokenizer().encode
        prompts = [f"twice;invert;add;u:Task {n}{'+' * (n % 3)}<|im_end|>\na:" for n in range(8)]
        self.rows = [{"prompt": self.encode(prompt)} for prompt in prompts]

    def logprobs(self, model, prompt, response):
        return super().logprobs(model, prompt, response)[torch.tensor(response.mask)]

    def values(self, prompt, response):
        return super().values(prompt, response)[torch.tensor(response.mask)]

    def score(self, prompt, response):
        total = response.environment.total
        return len("".join(response.outputs)) / 50 + total / 10 + total % 3

    def has_ended(self, response):
        return response.ended

    def generate(self, prompt, name=None, model=None, start=(), most=math.inf):
        response = copy.deepcopy(start) or Response(self.rows.index({"prompt": prompt}))
        while len(response) < len(start) + most and not response.ended:
            response.append(self.next_token(prompt, response, name, model or self.actor))
            response.mask.append(True)
            response.turn.append(PIECES[response[-1]])
            stops = self.config.generation.stop or []
            if response.turn[-1] in ENDS or any(each in "".join(response.turn) for each in stops):
                self.answer(response)
            response.ended |= len(response) == self.config.generation.max_new_tokens
        return response

    def answer(self, response):
        turn, response.turn, response.ended = response.turn, [], True
        if response.turns == self.config.tools.max_turns:
            return
        if MALFORMED in turn:
            reason = 'it needs a "name", and an object of "arguments"'
            outputs = [str({"error": f"The tool call is malformed: {reason}"})]
        else:
            outputs = [output_of(*CALLS[piece], response.environment) for piece in turn if piece in CALLS]
        closing = "\n" if turn[-1] in ENDS else "<|im_end|>\n"
        reply = self.encode(closing + "".join(f"t:{output}<|im_end|>\n" for output in outputs) + "a:")
        if outputs and len(response) + len(reply) < self.config.generation.max_new_tokens:
            response += reply
            response.mask += [False] * len(reply)
            response.outputs += outputs
            response.turns, response.ended = response.turns + 1, False


class PlainTools(WithTools, Plain):
    pass


class PlainToolQueue(WithTools, PlainQueue):
    pass
