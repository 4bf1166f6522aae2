"""Routing replay on Transformers' Qwen3-MoE, through hooks on its routers. Nothing here imports real_hpc."""

import contextlib

import torch

from tests.support.plain_queue import PlainQueue
from tests.support.plain_tools import WithTools


@contextlib.contextmanager
def on_routers(model, hook):
    """`hook` takes the index of a layer among those with experts, and its router's output."""
    routers = [layer.mlp.gate for layer in model.model.layers if hasattr(layer.mlp, "gate")]
    with contextlib.ExitStack() as stack:
        for index, router in enumerate(routers):
            stack.enter_context(router.register_forward_hook(lambda _, x, out, at=index: hook(at, out)))
        yield


@contextlib.contextmanager
def recording(model):
    """Gives a function that returns the routes [positions, layers, top] of all passes so far."""
    chosen = {}
    with on_routers(model, lambda index, output: chosen.setdefault(index, []).append(output[2])):
        yield lambda: torch.stack([torch.cat(each) for each in chosen.values()], 1)


def routes_of(model, ids):
    with torch.no_grad(), recording(model) as routes:
        model(torch.tensor([list(ids)]))
    return routes()


def replaying(model, routes):
    def choose(index, output):
        logits, _, chosen = output
        chosen = torch.cat([routes[:, index], chosen[len(routes) :]])
        weights = logits.softmax(1).gather(1, chosen)
        return (
            logits,
            weights / weights.sum(1, keepdim=True) if model.config.norm_topk_prob else weights,
            chosen,
        )

    return on_routers(model, choose)


class PlainReplay(PlainQueue):
    """A run without a queue is a queue with nothing waiting, and with no correction."""

    def __init__(self, assets, config):
        super().__init__(assets, config)
        config.rollout.correct_stale_tokens &= config.rollout.uses_queue
        self.routes = {}
        self.trained_routes = []
        """For each iteration, the routes of every response that has more than one token."""

    def sample_round(self, version):
        super().sample_round(version)
        for item in (item for group in self.unfinished + self.unscored for item in group):
            prompt, response = item["ids"]
            mask = getattr(response, "mask", [True] * len(response))
            last_sampled = max(at for at, is_sampled in enumerate(mask) if is_sampled)
            if len(item.get("routes", ())) < len(prompt) + last_sampled:
                self.add_routes(item, routes_of(self.history[version], prompt + response[:last_sampled]), 0)
            self.routes[id(response)] = item

    def go_on_with_cache(self, item, model, most):
        if not self.has_ended(item["ids"][1]):
            with recording(model) as routes:
                super().go_on_with_cache(item, model, most)
            self.add_routes(item, routes(), len(item.get("routes", ())))

    @staticmethod
    def add_routes(item, routes, first_position):
        known = item.get("routes", routes[:0])
        item["routes"] = torch.cat([known, routes[len(known) - first_position :]])

    def rollouts(self, rows):
        groups = super().rollouts(rows)
        items = [item for group in groups for item in group]
        self.trained_routes.append([item["routes"] for item in items if len(item["ids"][1]) > 1])
        return groups

    def logprobs(self, model, prompt, response):
        if model is not self.actor or not self.settings.replay_routing:
            return super().logprobs(model, prompt, response)
        with replaying(model, self.routes[id(response)]["routes"]):
            return super().logprobs(model, prompt, response)


class PlainToolReplay(WithTools, PlainReplay):
    pass
