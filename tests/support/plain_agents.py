"""Training on an agent as a plain loop. It writes each request's tokens by hand, and knows no segments."""

import asyncio
import hashlib
import json
import struct

import pytest
import torch

from real_hpc.core.files import read_lines
from real_hpc.core.trajectory import true_spans
from tests.support import some_agents
from tests.support.plain import Plain
from tests.support.plain_replay import replaying, routes_of
from tests.support.plain_tools import CALLS, ENDS, MALFORMED, PIECES
from tests.support.runs import metrics_of, tiny, weights_of

TIMES = ("tools/seconds", "tools/longest_seconds", "eval_tools/seconds", "eval_tools/longest_seconds")


def with_agent(assets, algorithm, *more):
    file = some_agents.__file__
    agent = [f"agent.function={file}:play", "agent.workers=1", "reward.path=null"]
    sizes = ["batch_size=4", "algorithm.group_size=2", "context_length=200", "generation.max_new_tokens=40"]
    saves = ["iterations=2", "checkpoint.every=1", "checkpoint.keep=4"]
    return [*tiny(assets, algorithm), *agent, *sizes, *saves, *more]


def digest_of(*parts):
    return hashlib.blake2b(b"".join(len(each).to_bytes(8) + each for each in parts), digest_size=16).digest()


def as_bytes(ids):
    return struct.pack(f"{len(ids)}i", *ids)


def letters(text):
    return [PIECES.index(letter) for letter in text]


class Response(list):
    """A list of turns, each with its whole context and its sampled tokens."""


class Reply(dict):
    """A message that remembers all tokens up to its end."""


class PlainAgents(Plain):
    def __init__(self, assets, config):
        super().__init__(assets, config)
        self.rows = [{"prompt": number} for number in range(8)]

    def logprobs(self, model, prompt, response):
        return torch.cat([Plain.logprobs(self, model, *turn) for turn in response])

    def score(self, prompt, response):
        return response.reward + (len(response) / 10 if self.config.reward.function else 0)

    def noise(self, key, *place):
        return super().noise(self.turn_key, *place)

    def generate(self, number, name):
        key = hashlib.blake2b(name.encode(), digest_size=8).digest()[::-1]
        response = Response()

        async def ask(messages, **options):
            return self.reply(response, key, messages, **options)

        response.reward = asyncio.run(some_agents.episode(ask, number))
        return response

    def reply(self, response, key, messages, max_tokens, stop=(), tools=(), seed=None):
        known = max((at + 1 for at, each in enumerate(messages) if isinstance(each, Reply)), default=0)
        earlier = messages[known - 1] if known else None
        added = letters("twice;" if tools else "")
        if earlier:
            added = [0] * (earlier.ids[-1] >= len(ENDS)) + letters("\n")
        for each in messages[known:]:
            added += [*letters(f"{each['role'][0]}:{each['content']}"), 0, *letters("\n")]
        added += letters("a:")
        context = (earlier.ids if earlier else []) + added
        context_digest = digest_of(earlier.digest if earlier else b"", as_bytes(added))
        asked = digest_of(key, context_digest, json.dumps([max_tokens, stop, seed]).encode())
        self.turn_key = int.from_bytes(digest_of(asked, bytes(8))[:8], "little")
        ids, pieces = [], []
        while len(ids) < max_tokens and not any(end in "".join(pieces) for end in (*ENDS, *stop)):
            ids.append(self.next_token(context, ids, "seeded", self.actor))
            pieces.append(PIECES[ids[-1]])
        response.append((context, ids))

        reply = Reply(role="assistant", content="".join(each for each in pieces if each not in ENDS))
        for string in stop:
            reply["content"] = reply["content"].partition(string)[0]
        if tools and MALFORMED not in pieces:
            arguments = [json.dumps({"x": CALLS[piece][1]}) for piece in pieces if piece in CALLS]
            reply["tool_calls"] = [{"id": "", "function": {"arguments": each}} for each in arguments]
        reply.ids, reply.digest = context + ids, digest_of(context_digest, as_bytes(ids))
        return reply


class PlainAgentReplay(PlainAgents):
    """The actor has experts, and each turn is trained with the routes that sampled it."""

    def generate(self, number, name):
        response = super().generate(number, name)
        response.routes = [routes_of(self.actor, context + ids[:-1]) for context, ids in response]
        return response

    def logprobs(self, model, prompt, response):
        if model is not self.actor:
            return super().logprobs(model, prompt, response)
        parts = []
        for turn, routes in zip(response, response.routes):
            with replaying(model, routes):
                parts.append(Plain.logprobs(self, model, *turn))
        return torch.cat(parts)


def turns_of(sample):
    """Each run of sampled tokens in a line of samples.jsonl, with the context that training gives it."""
    ids = sample["response_ids"]
    for span in true_spans(torch.tensor(sample["loss_mask"]).bool().numpy()):
        start = max((each for each in sample["segment_starts"] if each <= span.start), default=None)
        context = sample["prompt_ids"] + ids[: span.start] if start is None else ids[start : span.start]
        yield context, ids[span]


def assert_matches_plain_agent(folder, plain):
    samples = list(read_lines(folder.samples))
    assert [sorted(turns_of(each)) for each in samples] == [sorted(each) for _, _, each in plain.tokens]
    rewards = [plain.score(None, each) for _, _, each in plain.tokens]
    assert [each["reward"] for each in samples] == pytest.approx(rewards)
    sampled = sum(len(ids) for _, _, response in plain.tokens for _, ids in response)
    lengths = metrics_of(folder, "response_length")
    assert sum(lengths) / len(lengths) == pytest.approx(sampled / len(samples))
    assert max(metrics_of(folder, "logprob_gap")) < 1e-4
    torch.testing.assert_close(metrics_of(folder, "loss"), plain.losses, atol=2e-5, rtol=1e-4)
    expected = {name: value.data for name, value in plain.trained.named_parameters()}
    torch.testing.assert_close(weights_of(folder), expected, atol=2e-5, rtol=1e-4)
