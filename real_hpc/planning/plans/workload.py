"""What the planner knows of a run: the graph, the models' shapes, the lengths and the cluster's size."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from real_hpc.backend.traits import CUDA, DeviceTraits
from real_hpc.core.graph import DataflowGraph
from real_hpc.core.lengths import Lengths
from real_hpc.core.limits import Paging
from real_hpc.models.spec import AnyModel, ModelShape
from real_hpc.parallel.layout import Layout
from real_hpc.planning.plans.drafts import Drafts
from real_hpc.planning.plans.expert_load import ASSUMED_SKEW
from real_hpc.planning.plans.rollout import Rollout
from real_hpc.planning.plans.tool_load import ToolLoad
from real_hpc.planning.plans.vllm_pages import cached_values, vllm_pages
from real_hpc.planning.plans.vllm_splits import split_problem

WIDE_RANK_BYTES = 12 * 2**30
"""vLLM's tp may span nodes if half as many ranks would each hold more than this of the weights."""


class Evaluation(NamedTuple):
    """How an evaluation is cut into batches that stay within the memory that was planned for training."""

    rows: int
    every: int
    at_start: bool
    responses: int | None
    """The responses per prompt, or None for as many as in training."""

    def follows(self, iteration: int, last_iteration: int) -> bool:
        """Whether an evaluation comes after this iteration. Iteration 0 is the start of the run."""
        if iteration == 0:
            return self.at_start
        return iteration % self.every == 0 or iteration == last_iteration

    def batches(self, graph: DataflowGraph, batch_size: int) -> list[tuple[range, range | None]]:
        """Each batch's rows, and which of their responses it samples. None means as in training."""
        rows = _cut(self.rows, batch_size)
        if self.responses is None or graph.sampling_call is None:
            return [(part, None) for part in rows]
        members = _cut(self.responses, graph.calls[graph.sampling_call].responses)
        return [(part, some) for part in rows for some in members]


def evaluated_calls(graph: DataflowGraph) -> set[str]:
    """An evaluation needs only the reward, or the loss if the graph has no reward."""
    return graph.upstream(graph.producers["reward"]) if "reward" in graph.producers else set(graph.calls)


def _cut(count: int, size: int) -> list[range]:
    return [range(start, min(count, start + size)) for start in range(0, count, size)]


class Assignment(NamedTuple):
    """What the busiest generation replica decodes of one batch."""

    prompts: Any
    """The groups of which it has a response. It prefills and caches each one's prompt."""
    responses: Any
    sharers: Any
    """The replicas among which a group is divided."""


@dataclass(frozen=True)
class Workload:
    graph: DataflowGraph
    models: dict[str, AnyModel]
    batch_size: int
    lengths: Lengths
    dtype_bytes: int
    nodes: int
    node_size: int
    device: DeviceTraits = CUDA
    node_memory_bytes: float = math.inf
    """The host memory that a node of GPUs gives the job, where that is known."""
    function_seconds: float | None = None
    """The time that reward functions add per response on a replica, if the user gave it."""
    iterations: int | None = None
    evaluation: Evaluation | None = None
    rollout: Rollout | None = None
    """The rollout queue's settings, or None if the run has no such settings."""
    tools: ToolLoad | None = None
    engine: str = "builtin"
    is_custom: bool = False
    """Whether the algorithm is the user's own, whose generate calls may also infer."""
    drafter_shape: ModelShape | None = None
    quantization: str | None = None
    """These two rule out some tp values for vLLM."""
    top_k: int = 0
    top_p: float = 1.0
    scores_early: bool = False
    """Whether the reward's functions score each group as soon as it ends, while others still decode."""
    equal_share: float = 0.0
    """The expected or measured share of groups with equal rewards. It changes only the estimate."""
    kept_cache_call: str | None = None
    """The generate call whose interrupted responses keep their KV caches in host memory."""
    drafts: Drafts | None = None
    fp8_cache: bool = False
    """Only vLLM has drafts and FP8."""
    expert_skew: float = ASSUMED_SKEW
    """The expected or measured deviation of the experts' loads; see `expert_load.py`."""

    @property
    def world_size(self) -> int:
        return self.nodes * self.node_size

    @property
    def paging(self) -> Paging:
        return self.device.vllm_paging if self.engine == "vllm" else self.device.paging

    def uses_vllm(self, call: str) -> bool:
        return self.engine == "vllm" and self.graph.calls[call].kind == "generate"

    def pages_for_group(self, responses: Any, drafted_tokens: int = 0) -> Any:
        """The most KV pages that a prompt and this many responses can fill."""
        lengths = self.lengths
        paging = self.paging
        # A slightly shorter prompt can have one page fewer to share.
        prompts = range(max(1, lengths.max_prompt - paging.page_tokens), lengths.max_prompt + 1)
        if lengths.mean_prompt == lengths.max_prompt:
            prompts = prompts[-1:]
        longest = lengths.max_response + drafted_tokens
        counts: Any = np.expand_dims(responses, -1)
        return paging.pages_for_group(np.array(prompts), counts, longest).max(-1)

    def state_pages(self, call: str, layout: Layout) -> int:
        """The pages that a running response takes beyond its tokens, if the model has recurrent states."""
        if not (self.uses_vllm(call) and self.shape_of(call).is_recurrent):
            return 0
        large = vllm_pages(self.shape_of(call), layout, self.paging, self.dtype_bytes, self.cache_value_bytes)
        # vLLM's pages are then larger than ours. On average, a response leaves half of its last one empty,
        # and has its own copy of half a page of its prompt.
        return self.paging.pages_for(large.state_tokens + large.page_tokens)

    def least_pages(self, call: str, layout: Layout) -> int:
        """The pages that the longest prompt and one full response take."""
        return self.pages_for_group(1) + self.state_pages(call, layout)

    def useful_pages(self, call: str, layout: Layout, keep_groups: Any) -> Any:
        """The pages that let a replica decode all its responses at once. Two stages may split a group."""
        prompts, responses, _ = self.assignment(call, layout.dp, keep_groups)
        fewest, larger_groups = divmod(responses, prompts)
        drafted = self.drafts.tokens if self.drafts else 0
        batch_pages = (prompts - larger_groups) * self.pages_for_group(fewest, drafted)
        batch_pages += larger_groups * self.pages_for_group(fewest + 1, drafted)
        batch_pages += responses * self.state_pages(call, layout)
        split_prompt_pages = (layout.pp - 1) * (self.lengths.max_prompt // self.paging.page_tokens)
        resumed_pages = batch_pages
        if call == self.kept_cache_call:  # a restored response shares no pages with its group
            resumed_pages = responses * self.pages_for_group(1, drafted)
        return batch_pages + (self.decoding_batches(call) - 1) * resumed_pages + split_prompt_pages

    @property
    def fp8_weights(self) -> bool:
        return self.engine == "vllm" and self.quantization is not None

    @property
    def cache_value_bytes(self) -> int:
        return 1 if self.fp8_cache else self.dtype_bytes

    def cache_token_bytes(self, call: str, layout: Layout) -> int:
        """The bytes of one cached token on a rank of the fullest stage, with the drafter's part."""
        return cached_values(self.shape_of(call), layout, self.drafts) * self.cache_value_bytes

    def keeps_copies(self, model: str) -> bool:
        """With trained adapters, each layout keeps the frozen base, and only the adapters move."""
        return bool(self.models[model].lora) and model in self.graph.trainers

    def needs_home_tp(self, call: str) -> bool:
        """In 16 bits, recomputed log-probabilities round as the trainer's only with the trainer's tp."""
        return self.dtype_bytes == 2 and "recomputed_logprobs" in self.graph.calls[call].outputs

    def model_of(self, call: str) -> AnyModel:
        return self.models[self.graph.calls[call].model]

    def shape_of(self, call: str) -> ModelShape:
        """The call's model, which must be sharded. It always is if the call generates or trains."""
        return cast(ModelShape, self.model_of(call))

    def replica_prompts(self, call: str, dp: Any) -> Any:
        """The busiest replica's prompts in a call, or in one minibatch of a train call."""
        definition = self.graph.calls[call]
        return -(-self.batch_size // (dp * (definition.minibatches if definition.kind == "train" else 1)))

    @property
    def queued_calls(self) -> list[str]:
        return self.rollout.queued_calls(self.graph) if self.rollout else []

    @property
    def queue_bytes(self) -> int:
        if self.rollout is None:
            return 0
        responses = self.batch_size * self.graph.calls[self.queued_calls[0]].responses
        routes = self.route_bytes(self.queued_calls[0])
        return self.rollout.most_bytes(responses, self.lengths.max_response, routes)

    def route_token_bytes(self, call: str) -> int:
        """The bytes of the routes that a call records per token. Most calls record none."""
        if not self.graph.route_readers(call):
            return 0
        return sum(
            each.top * each.route_dtype.itemsize for each in self.shape_of(call).expert_layers.values()
        )

    def route_bytes(self, call: str) -> int:
        """The routes that a call records for one batch. They are never padded, so the mean lengths count."""
        lengths = self.lengths
        tokens = lengths.mean_prompt + self.graph.calls[call].responses * lengths.mean_response
        return round(self.batch_size * tokens * self.route_token_bytes(call))

    def round_tokens(self, call: str) -> int:
        """The most tokens that a generate call adds to a response at once."""
        limit = self.lengths.max_response
        rollout = self.rollout
        return min(limit, rollout.round_tokens or limit) if rollout and call in self.queued_calls else limit

    def assignment(self, call: str, dp: Any, keep_groups: Any) -> Assignment:
        """The replicas take a batch's responses in turn, or with `keep_groups` its whole groups."""
        group_size = self.graph.calls[call].responses
        unit = 1 + keep_groups * (group_size - 1)
        units = -(-self.batch_size * group_size // (unit * dp))
        prompts = np.minimum(self.batch_size, units)
        return Assignment(prompts, units * unit, np.minimum(dp, group_size // unit))

    def exchanges_responses(self, call: str, keep_groups: Any) -> Any:
        """Whether a response may decode on another replica than the one that has its row of the batch."""
        has_groups = self.graph.calls[call].responses > 1
        return (has_groups & np.logical_not(keep_groups)) | (call in self.queued_calls)

    def decoding_batches(self, call: str) -> int:
        """The most batches that a generate call works on at once, with those of earlier rounds."""
        return -(-self.lengths.max_response // self.round_tokens(call))

    def decoding_responses(self, call: str, dp: Any, keep_groups: Any) -> Any:
        """The most responses that a generation replica works on at once."""
        return self.assignment(call, dp, keep_groups).responses * self.decoding_batches(call)

    def may_skip(self, call: str) -> bool:
        """Whether the call skips groups with equal rewards. Dropping them leaves none to skip."""
        drops = self.rollout is not None and self.rollout.drops_groups
        return self.graph.calls[call].skips_equal_groups and not drops

    def computed_share(self, call: str) -> float:
        """The share of a batch's groups that the call computes."""
        return 1 - self.equal_share if self.may_skip(call) else 1.0

    def runs_in_background(self, call: str) -> bool:
        """Whether the call is priced as waiting only for what early scoring has left of its work."""
        return self.scores_early and bool(self.function_seconds) and self.graph.calls[call].model == "reward"

    @functools.cached_property
    def time_left_at_endings(self) -> np.ndarray:
        """The share of generation's time that is left as equal parts of its groups reach the reward."""
        sampler = self.graph.sampling_call
        # In rounds, a group's iteration is known only when its round ends, and the reward must be told it.
        if sampler is None or self.decoding_batches(sampler) > 1:
            return np.zeros(1)
        return self.lengths.responses.time_left_at_endings(self.graph.calls[sampler].responses)

    def batches_per_iteration(self, call: str) -> float:
        """The batches that a call handles per iteration. Dropped groups are generated and scored too."""
        return 1 / (1 - self.rollout.dropped_share) if self.rollout and call in self.queued_calls else 1.0

    def takes_budget(self, call: str) -> bool:
        """Whether the call's plan may have `micro_batch_tokens`."""
        return self.graph.calls[call].kind != "generate" and self.model_of(call).sharded

    def unit_responses(self, call: str) -> int:
        """The responses that stay together under a token budget. Inference never needs a whole group."""
        definition = self.graph.calls[call]
        return 1 if definition.kind == "infer" or definition.splits_groups else definition.responses

    def least_budget(self, call: str) -> int:
        return self.lengths.max_prompt + self.unit_responses(call) * self.lengths.max_response

    def tensor_degrees(self, model: str) -> list[int]:
        """The tp values that the model allows and that stay inside a node."""
        return [
            tp for tp in divisors(self.node_size) if self.models[model].split_error(Layout(tp=tp)) is None
        ]

    def wide_degrees(self, model: str) -> list[int]:
        """The tp values over whole nodes. vLLM has no pipeline, so a large model needs them to generate."""
        shape = self.models[model]
        if not any(call.kind == "generate" and call.model == model for call in self.graph.calls.values()):
            return []
        most = min(self.world_size, int(2 * shape.parameters * self.dtype_bytes / WIDE_RANK_BYTES))
        whole_nodes = range(2 * self.node_size, most + 1, self.node_size)
        return [tp for tp in whole_nodes if shape.split_error(Layout(tp=tp)) is None]

    def mesh_sizes(self) -> list[int]:
        """A mesh is an aligned part of one node, or consecutive whole nodes."""
        return divisors(self.node_size)[:-1] + [nodes * self.node_size for nodes in range(1, self.nodes + 1)]

    def vllm_split_problem(self, call: str, tp: int) -> str | None:
        if not self.uses_vllm(call):
            return None
        return split_problem(self.shape_of(call), tp, self.drafter_shape, self.quantization)

    def replica_counts(self, split: Layout) -> list[int]:
        """The dp values with which a split fills some mesh."""
        counts = (size // split.size for size in self.mesh_sizes() if size % split.size == 0)
        least = 2 if split.zero3 and split.cp == 1 else 1
        return [dp for dp in counts if dp >= least and dp * split.stage_size % split.ep == 0]

    def is_mesh(self, first_rank: int, size: int) -> bool:
        whole_or_part = size > 0 and (size % self.node_size == 0 or self.node_size % size == 0)
        return whole_or_part and first_rank % min(size, self.node_size) == 0

    def key_bytes(self, producer: str) -> int:
        """An upper estimate of one output of a call, over the whole batch."""
        return 8 * self.batch_size * self.graph.calls[producer].responses * self.lengths.max_response

    @property
    def tokens_per_iteration(self) -> float:
        calls = self.graph.calls.values()
        generated = sum(call.responses for call in calls if call.kind == "generate")
        responses = generated or max(call.responses for call in calls)
        return self.batch_size * responses * (self.lengths.mean_prompt + self.lengths.mean_response)


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
