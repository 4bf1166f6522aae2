"""The rollout queue's rules in one process. It keeps every old model, and samples only when it must."""

import copy
import math

import torch
import transformers

from tests.support.plain import Plain

REWARD = "def f(completion_ids): return [float(sum(ids) % 3 == 0) for ids in completion_ids]"


class PlainQueue(Plain):
    def __init__(self, assets, config):
        super().__init__(assets, config)
        self.history, self.unfinished, self.unscored, self.ready = [], [], [], []
        self.rounds, self.dropped, self.ages = 0, 0, []

    def score(self, prompt, response):
        return (
            float(sum(response) % 3 == 0) if self.config.reward.function else super().score(prompt, response)
        )

    def sample_round(self, version):
        size, model = self.config.batch_size, self.history[version]
        self.rounds += 1
        for position in range((self.rounds - 1) * size, self.rounds * size):
            prompt = self.rows[position % len(self.rows)]["prompt"]
            name = f"{self.config.seed}/{self.rounds}/train/actor_generate/0/{position}"
            self.unfinished.append(
                [
                    {"ids": (prompt, []), "name": f"{name}/{member}", "old": torch.zeros(0), "versions": []}
                    for member in range(self.settings.group_size)
                ]
            )
        for item in (item for group in self.unfinished for item in group):
            prompt, start = item["ids"]
            most = self.config.rollout.round_tokens or math.inf
            if self.config.rollout.keep_cache:
                self.go_on_with_cache(item, model, most)
            else:
                item["ids"] = prompt, self.generate(prompt, item["name"], model, start, most)
                item["old"] = torch.cat([item["old"], self.logprobs(model, *item["ids"])[len(item["old"]) :]])
            item["versions"] += [version] * (len(item["old"]) - len(item["versions"]))
        groups, self.unfinished = self.unfinished, []
        for group in groups:
            has_ended = all(self.has_ended(item["ids"][1]) for item in group)
            (self.unscored if has_ended else self.unfinished).append(group)

    def go_on_with_cache(self, item, model, most):
        """Transformers' own cache stays with the response, whichever weights filled it."""
        prompt, response = item["ids"]
        cache = item.setdefault("cache", transformers.DynamicCache())
        for _ in range(most):
            if self.has_ended(response):
                return
            unseen = torch.tensor([(prompt + response)[cache.get_seq_length() :]])
            logits = model(unseen, past_key_values=cache, use_cache=True).logits[0, -1]
            response.append(self.draw(logits, prompt, response, item["name"]))
            logprob = (logits / self.temperature).log_softmax(0)[response[-1]]
            item["old"] = torch.cat([item["old"], logprob[None]])

    @torch.no_grad()
    def rollouts(self, rows):
        size, settings = self.config.batch_size, self.config.rollout
        self.history.append(copy.deepcopy(self.actor))
        while len(self.ready) < size:
            while len(self.unscored) < size:
                self.sample_round(max(0, self.iteration - 1 - settings.staleness))
            groups, self.unscored = self.unscored[:size], self.unscored[size:]
            for group in groups:
                if settings.drop_equal_rewards and len({self.score(*item["ids"]) for item in group}) == 1:
                    self.dropped += 1
                else:
                    self.ready.append(group)
        groups, self.ready = self.ready[:size], self.ready[size:]
        items = [item for group in groups for item in group]
        for item in items:
            item["score"], item["reference"] = (
                self.score(*item["ids"]),
                self.logprobs(self.reference, *item["ids"]),
            )
            if settings.correct_stale_tokens:
                item["recomputed"] = self.logprobs(self.actor, *item["ids"])
            self.tokens.append((self.iteration, *item["ids"]))
        self.ages.append([self.iteration - 1 - version for item in items for version in item["versions"]])
        return groups
