"""The rollout queue's settings as the planner sees them. docs/rollouts.md gives the rules."""

from typing import NamedTuple

from real_hpc.core.graph import DataflowGraph

QUEUED_TOKEN_BYTES = 12
"""A queued token has an id, a log-probability and the version of the weights that sampled it."""


class Rollout(NamedTuple):
    staleness: int = 0
    round_tokens: int | None = None
    drops_groups: bool = False
    dropped_share: float = 0.0
    """The expected or measured share of groups that are dropped. It changes only the estimate."""

    def rounds_per_response(self, limit: int) -> int:
        """The most rounds that a response of `limit` tokens takes."""
        return -(-limit // (self.round_tokens or limit))

    def most_bytes(self, responses_per_batch: int, limit: int, route_bytes: int) -> int:
        """What the queue keeps in host memory. The generating replicas divide this among them.

        `route_bytes` is the size of one batch's routes.
        """
        # Besides finished and unfinished batches, one batch may wait for scores, and a rescue may need two.
        batches = self.staleness + 1 + self.rounds_per_response(limit) + self.drops_groups + 2
        return batches * (responses_per_batch * limit * QUEUED_TOKEN_BYTES + route_bytes)

    def queued_calls(self, graph: DataflowGraph) -> list[str]:
        """The calls that run ahead, and whose results an iteration takes from the queue."""
        keys = ("response", "reward") if self.drops_groups else ("response",)
        return [graph.producers[key] for key in keys]

    def refusal(self, graph: DataflowGraph) -> str | None:
        """Why the graph cannot use the queue, if it cannot."""
        sampler = graph.sampling_call
        if sampler is None:
            return "no generate call produces `response`"
        if graph.calls[sampler].model != "actor" or sampler in graph.base_calls:
            return f"{sampler} does not sample from the actor"
        if "actor" not in graph.trainers:
            return "the actor is not trained"
        if graph.parents[sampler] or "prompt" not in graph.calls[sampler].inputs:
            return f"{sampler} must read `prompt` and no other call's output, because it runs ahead of them"
        return _refusal_to_drop(graph, sampler) if self.drops_groups else None


def _refusal_to_drop(graph: DataflowGraph, sampler: str) -> str | None:
    responses = graph.calls[sampler].responses
    if responses < 2:
        return "a group of one response always has equal rewards; raise algorithm.group_size"
    scorer = graph.calls.get(graph.producers.get("reward", ""))
    if scorer is None:
        return "no call produces `reward`, by which groups are dropped"
    reads_groups = list(graph.parents[scorer.name]) == [sampler] and scorer.responses == responses
    if not reads_groups or list(scorer.outputs) != ["reward"]:
        return f"{scorer.name} must score the responses of {sampler} alone, and produce `reward` alone"
    if scorer.model in graph.trainers:
        return f"{scorer.name} runs a model that is trained, so it cannot score ahead"
    return None
