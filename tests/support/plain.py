"""Each algorithm in one process, a sequence at a time, on Transformers models and torch's AdamW.

Nothing here imports real_hpc. Each engine's sampler is written again, in Python integers.
"""

import hashlib
import json
import math
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers

from tests.support.models import EOS, STOP_TOKENS, load_reference
from tests.support.runs import metrics_of, tokens_of, weights_of


def _split_mix(state, counter):
    x = (state + (counter + 1) * 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def _murmur3(words):
    """Austin Appleby's 32-bit hash, with a seed of 0."""

    def rotated(x, bits):
        x %= 2**32
        return (x << bits | x >> 32 - bits) % 2**32

    x = 0
    for word in words:
        x = rotated(x ^ rotated(word * 0xCC9E2D51, 15) * 0x1B873593, 13) * 5 + 0xE6546B64
    x = x % 2**32 ^ 4 * len(words)
    x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
    x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
    return x ^ x >> 16


def _sampled_by_run(config):
    path = Path(config.run_dir or "", "samples.jsonl")
    samples = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return [(each["iteration"], (*each["prompt_ids"], *each.get("response_ids", []))) for each in samples]


class Plain:
    def __init__(self, assets, config):
        self.config, self.settings = config, config.algorithm
        self.actor, self.reference = load_reference(config.actor.path), load_reference(config.actor.path)
        self.critic, self.reward = (
            load_reference(assets / name, score=True) for name in ("critic", "reward")
        )
        self.trained = self.actor
        if self.settings.name == "reward_model":
            self.trained = load_reference(assets / "critic", score=True)
            self.trained.config.pad_token_id = EOS  # as TRL sets it for a tokenizer without a pad token
        tokenizer = transformers.AutoTokenizer.from_pretrained(assets / "actor")
        with open(config.data.path) as file:
            self.rows = [
                {key: tokenizer.encode(str(text)) for key, text in json.loads(line).items()} for line in file
            ]
        self.temperature = 1.0 if "chosen" in self.rows[0] else config.generation.temperature
        self.optimizers, self.kl_coef = {}, self.settings.kl_coef
        self.tokens, self.losses = [], []
        self.guesses = _sampled_by_run(config)
        self.known_logits = {}

    def run(self):
        size = self.config.batch_size
        for iteration in range(1, self.config.iterations + 1):
            self.iteration = iteration
            self.positions = range((self.iteration - 1) * size, self.iteration * size)
            getattr(self, self.settings.name)(
                [self.rows[position % len(self.rows)] for position in self.positions]
            )
        return self

    # Models

    def logprobs(self, model, prompt, response):
        logits = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
        return (logits / self.temperature).log_softmax(1)[range(len(response)), response]

    def values(self, prompt, response):
        hidden = self.critic.model(torch.tensor([prompt + response])).last_hidden_state
        return self.critic.score(hidden)[0, len(prompt) - 1 : -1, 0]

    def score(self, prompt, response):
        score = self.reward(torch.tensor([prompt + response])).logits.item()
        limit = self.settings.reward_clip or math.inf
        return min(max(score, -limit), limit)

    def has_ended(self, response):
        return len(response) == self.config.generation.max_new_tokens or bool(
            set(response) & set(STOP_TOKENS)
        )

    def generate(self, prompt, name=None, model=None, start=(), most=math.inf):
        response = list(start)
        while len(response) < len(start) + most and not self.has_ended(response):
            response.append(self.next_token(prompt, response, name, model or self.actor))
        return response

    @torch.no_grad()
    def logits_after(self, model, ids):
        """One pass over a guess at how `ids` go on also gives the later logits, for as long as it is right.

        The guesses are the run's own samples. The model is causal, so a wrong one costs only time.
        """
        known = self.known_logits.setdefault(model, {})
        if ids not in known:
            guesses = (each for at, each in self.guesses if at >= self.iteration and each[: len(ids)] == ids)
            guess = next(guesses, ids)
            for length, logits in enumerate(model(torch.tensor([guess]), use_cache=False).logits[0], 1):
                known[guess[:length]] = logits
        return known[ids]

    def next_token(self, prompt, response, name, model):
        return self.draw(self.logits_after(model, (*prompt, *response)), prompt, response, name)

    def draw(self, logits, prompt, response, name):
        """Greedy without a name."""
        logits = logits.double() / self.temperature
        if top_k := self.config.generation.top_k:
            logits[logits < logits.topk(top_k).values[-1]] = -math.inf
        if name:
            key = int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), "little")
            uniform = [self.noise(key, prompt, response, token) for token in range(len(logits))]
            logits += torch.tensor([-math.log(-math.log(value)) for value in uniform])
        return int(logits.argmax())

    def noise(self, key, prompt, response, token):
        """Uniform. The vocabulary is one block, so only the second level's noise matters."""
        if self.config.generation.engine == "vllm":
            words = key % 2**32, key % 2**63 >> 32, len(prompt) + len(response) - 1, token
            return 1 - (_murmur3(words) + 0.5) / 2**32
        return (_split_mix(_split_mix(key, len(response)), token) % 2**52 + 0.5) / 2**52

    @torch.no_grad()
    def rollouts(self, rows):
        groups = []
        for position, row in zip(self.positions, rows):
            prompt, group = row["prompt"], []
            for member in range(self.settings.group_size):
                name = f"{self.config.seed}/{self.iteration}/train/actor_generate/0/{position}/{member}"
                response = self.generate(prompt, name)
                old, reference = (
                    self.logprobs(model, prompt, response) for model in (self.actor, self.reference)
                )
                group.append(
                    {
                        "ids": (prompt, response),
                        "old": old,
                        "reference": reference,
                        "score": self.score(prompt, response),
                    }
                )
                self.tokens.append((self.iteration, prompt, response))
            groups.append(group)
        return groups

    def train(self, model, groups, terms_of):
        """The loss of a minibatch is the mean of all its terms."""
        settings, count = self.config.optimizer, self.settings.minibatches
        if model not in self.optimizers:
            matrices, vectors = (
                [p for p in model.parameters() if (p.dim() > 1) == wanted] for wanted in (True, False)
            )
            decays = [
                {"params": matrices, "weight_decay": settings.weight_decay},
                {"params": vectors, "weight_decay": 0},
            ]
            self.optimizers[model] = torch.optim.AdamW(decays, eps=settings.eps)
        self.known_logits.pop(model, None)
        optimizer, losses = self.optimizers[model], []
        for number in range(count):
            update, warmup = (self.iteration - 1) * count + number, settings.warmup_updates
            progress = (update - warmup) / (self.config.iterations * count - warmup)
            ratio = (update + 1) / warmup if update < warmup else 1 - progress * (settings.decay == "linear")
            for group in optimizer.param_groups:
                group["lr"] = settings.lr * ratio
            loss = torch.cat(
                [terms_of(item).flatten() for group in groups[number::count] for item in group]
            ).mean()
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), settings.max_grad_norm)
            optimizer.step()
            losses.append(loss.item())
        if model is self.trained:
            self.losses.append(sum(losses) / count)

    def train_policy(self, groups, kl_coef=0.0):
        def terms(item):
            new, before = self.logprobs(self.actor, *item["ids"]), item.get("recomputed", item["old"])
            ratio, high = (new - before).exp(), self.settings.clip_high or self.settings.clip
            objective = torch.minimum(
                ratio * item["advantage"], ratio.clamp(1 - self.settings.clip, 1 + high) * item["advantage"]
            )
            objective = objective * (before - item["old"]).exp().clamp(max=2)
            loss = kl_coef * ((item["reference"] - new).exp() - (item["reference"] - new) - 1) - objective
            return loss.mean() if self.settings.loss_mean == "sequence" else loss

        self.train(self.actor, groups, terms)

    def penalised(self, item):
        return item["score"] - self.kl_coef * (item["old"] - item["reference"]).sum()

    # Algorithms

    def ppo(self, rows):
        groups, settings = self.rollouts(rows), self.settings
        items = [item for group in groups for item in group]
        for item in items:
            item["values"] = self.values(*item["ids"]).detach()
            rewards = -self.kl_coef * (item["old"] - item["reference"])
            rewards[-1] += item["score"]
            advantage, following, advantages = 0.0, 0.0, []
            for reward, value in zip(rewards.flip(0), item["values"].flip(0)):
                advantage = (
                    reward
                    + settings.gamma * following
                    - value
                    + settings.gamma * settings.gae_lambda * advantage
                )
                advantages, following = [advantage, *advantages], value
            item["advantage"] = torch.stack(advantages)
            item["returns"] = item["advantage"] + item["values"]
        everything = torch.cat([item["advantage"] for item in items])
        for item in items:
            item["advantage"] = (item["advantage"] - everything.mean()) / (
                everything.var(correction=0) + 1e-8
            ).sqrt()
        self.train_policy(groups)

        def value_terms(item):
            values = self.values(*item["ids"])
            clipped = item["values"] + (values - item["values"]).clamp(
                -settings.value_clip, settings.value_clip
            )
            return torch.maximum((values - item["returns"]) ** 2, (clipped - item["returns"]) ** 2) / 2

        self.train(self.critic, groups, value_terms)
        if settings.kl_target:
            kl = sum((item["old"] - item["reference"]).sum().item() for item in items) / len(items)
            self.kl_coef *= (
                1 + min(max(kl / settings.kl_target - 1, -0.2), 0.2) * len(items) / settings.kl_horizon
            )

    def grpo(self, rows):
        groups = self.rollouts(rows)
        for group in groups:
            scores = torch.tensor([item["score"] for item in group])
            for item in group:
                item["advantage"] = (item["score"] - scores.mean()) / (
                    scores.std() + 1e-4 if self.settings.divide_by_deviation else 1
                )
        self.train_policy(groups, self.kl_coef)

    def rloo(self, rows):
        groups = self.rollouts(rows)
        for group in groups:
            for item in group:
                others = [self.penalised(other) for other in group if other is not item]
                item["advantage"] = self.penalised(item) - sum(others) / len(others)
        self.train_policy(groups)

    def remax(self, rows):
        groups = self.rollouts(rows)
        with torch.no_grad():
            for row, group in zip(rows, groups):
                for item in group:
                    item["advantage"] = self.penalised(item) - self.score(
                        row["prompt"], self.generate(row["prompt"])
                    )
        self.train_policy(groups)

    def sft(self, rows):
        self.train(
            self.actor,
            [[row] for row in rows],
            lambda row: -self.logprobs(self.actor, row["prompt"], row["chosen"] + [EOS]),
        )

    def train_on_pairs(self, rows, reward):
        def terms(row):
            chosen, rejected = (reward(row["prompt"], row[key] + [EOS]) for key in ("chosen", "rejected"))
            return -F.logsigmoid(chosen - rejected)

        self.train(self.trained, [[row] for row in rows], terms)

    def dpo(self, rows):
        def reward(*ids):
            return (
                self.settings.beta
                * (self.logprobs(self.actor, *ids) - self.logprobs(self.reference, *ids).detach()).sum()
            )

        self.train_on_pairs(rows, reward)

    def reward_model(self, rows):
        self.train_on_pairs(
            rows, lambda prompt, response: self.trained(torch.tensor([prompt + response])).logits
        )


def assert_matches_plain(folder, plain):
    assert tokens_of(folder) == plain.tokens
    torch.testing.assert_close(metrics_of(folder, "loss"), plain.losses, atol=2e-5, rtol=1e-4)
    exported, expected = weights_of(folder), dict(plain.trained.named_parameters())
    torch.testing.assert_close(
        exported, {name: value.data for name, value in expected.items()}, atol=2e-5, rtol=1e-4
    )
