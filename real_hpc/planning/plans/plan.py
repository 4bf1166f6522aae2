"""A plan: each call's layout and options, as `calls` in plan.json stores them."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from real_hpc.core.errors import UserError, suggestion
from real_hpc.core.files import read_json
from real_hpc.parallel.layout import Layout
from real_hpc.planning.plans.kept_room import room_tokens
from real_hpc.planning.plans.workload import Workload

FORMAT = 1
SMALL_CACHE_BYTES = 2**31
DEFAULT_HOST_SHARE = 0.5
"""Without `kept_tokens`, kept caches take at most this share of a node's host memory."""
# This holds each stored key's least value, which is also its default unless the key is optional.
_LEAST = Layout()._asdict() | {"micro_batches": 1}
_LEAST |= {"recompute": False, "offload": False, "cache_tokens": 1, "micro_batch_tokens": 1}
_LEAST |= {"keep_groups": False, "kept_tokens": 0}
_OPTIONAL = ("cache_tokens", "micro_batch_tokens", "kept_tokens")
_WRITTEN_IF_USED = ("cp", "ep", "zero3")
"""These keys are left out at their defaults, so that a stored plan without them keeps its checksum."""


@dataclass(frozen=True)
class CallPlan:
    """To price many plans at once, the search puts arrays in dp and in the options."""

    layout: Layout = Layout()
    micro_batches: int = 1
    """A replica's share of a call, or of a minibatch, is cut into at least this many."""
    recompute: bool = False
    offload: bool = False
    """Whether an idle model keeps its frozen weights, or else its optimizer state, on the host."""
    cache_tokens: int | None = None
    """The size of one generation replica's KV cache. Without it, `micro_batches` sets the size."""
    micro_batch_tokens: int | None = None
    """The most packed tokens per micro-batch. Without it, groups stay whole and on their own replica."""
    keep_groups: bool = False
    """Whether a generate call decodes each group on one replica, and does not assign responses singly."""
    kept_tokens: int | None = None
    """A generation replica's room in host memory for the caches that `rollout.keep_cache` keeps."""


Plan = dict[str, CallPlan]


def plan_to_json(plan: Plan) -> dict[str, Any]:
    return {name: _call_to_json(call) for name, call in plan.items()}


def _call_to_json(call: CallPlan) -> dict[str, Any]:
    fields = call.layout._asdict().items()
    stored = {key: value for key, value in fields if key not in _WRITTEN_IF_USED or value != _LEAST[key]}
    stored |= {"micro_batches": call.micro_batches, "recompute": call.recompute, "offload": call.offload}
    optional = {"cache_tokens": call.cache_tokens, "micro_batch_tokens": call.micro_batch_tokens}
    optional |= {"keep_groups": call.keep_groups or None, "kept_tokens": call.kept_tokens}
    return stored | {key: value for key, value in optional.items() if value is not None}


def plan_from_json(calls: Any) -> Plan:
    if not isinstance(calls, dict) or not all(isinstance(call, dict) for call in calls.values()):
        raise UserError('"calls" must map each call\'s name to its layout')
    return {name: _call_from_json(name, settings) for name, settings in calls.items()}


def _call_from_json(name: str, settings: dict[str, Any]) -> CallPlan:
    values: dict[str, Any] = _LEAST | dict.fromkeys(_OPTIONAL)
    for key, value in settings.items():
        if key in _OPTIONAL and value is None:
            continue
        if key not in _LEAST:
            raise UserError(f"{name} has an unknown key {key!r}.{suggestion(key, _LEAST)}")
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not type(_LEAST[key]) or value < _LEAST[key]:
            wanted = "true or false" if _LEAST[key] is False else f"a whole number from {_LEAST[key]}"
            raise UserError(f"{name}.{key} must be {wanted}, not {value!r}")
        values[key] = value
    layout = Layout(**{key: values.pop(key) for key in Layout._fields})
    return CallPlan(layout, **values)


def read_plan(path: Path, workload: Workload) -> Plan:
    """Ignores all of a plan.json but its calls."""
    return stored_plan(read_json(path, newest_format=FORMAT), path, workload)


def stored_plan(stored: dict[str, Any], path: Path, workload: Workload | None) -> Plan:
    """The calls in a plan.json's contents. With a workload they are completed, and otherwise as written."""
    try:
        plan = plan_from_json(stored.get("calls"))
        return completed(plan, workload) if workload else plan
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def completed(plan: Plan, workload: Workload) -> Plan:
    """A user's plan as it runs: checked, in the order of the graph's calls, and with what it implies."""
    check_plan(plan, workload)
    return {
        name: replace(plan[name], layout=_as_run(workload, name, plan[name].layout))
        for name in workload.graph.calls
    }


def _as_run(workload: Workload, name: str, layout: Layout) -> Layout:
    """vLLM always divides the experts among its tp ranks, and a single copy has nothing to shard."""
    if workload.uses_vllm(name) and workload.model_of(name).has_experts and layout.ep == 1:
        layout = layout._replace(ep=layout.tp)
    return layout._replace(zero3=False) if layout.dp * layout.cp == 1 else layout


def check_plan(plan: Plan, workload: Workload) -> None:
    calls = workload.graph.calls
    if unknown := [name for name in plan if name not in calls]:
        raise UserError(f"the algorithm has no call {unknown[0]}; its calls are {', '.join(calls)}")
    if missing := [name for name in calls if name not in plan]:
        raise UserError(f"the plan has no layout for {', '.join(missing)}")
    for name, call in plan.items():
        layout = call.layout
        if layout.stop_rank > workload.world_size:
            raise UserError(
                f"{name} uses ranks {layout.first_rank} to {layout.ranks[-1]}, but the cluster has "
                f"{workload.world_size}; change the plan, cluster.nodes or cluster.devices_per_node"
            )
        _check_split(workload, name, layout)
        if call.cache_tokens is not None:
            _check_cache(workload, name, layout, call.cache_tokens)
        if call.keep_groups and calls[name].kind != "generate":
            raise UserError(f"{name} does not generate, so it takes no keep_groups")
        if call.kept_tokens is not None and calls[name].kind != "generate":
            raise UserError(f"{name} does not generate, so it takes no kept_tokens")
        if call.micro_batch_tokens is not None:
            _check_budget(workload, name, call.micro_batch_tokens)


def _check_split(workload: Workload, name: str, layout: Layout) -> None:
    if workload.graph.calls[name].kind == "generate":
        _check_generation_split(workload, name, layout)
    reason = workload.model_of(name).split_error(_as_run(workload, name, layout))
    if reason := reason or workload.vllm_split_problem(name, layout.tp):
        raise UserError(f"{name}: {reason}")
    if layout.stage_size % layout.ep:
        raise UserError(
            f"{name}: ep={layout.ep} does not divide a stage's {layout.stage_size} ranks (dp x cp x tp)"
        )


def _check_generation_split(workload: Workload, name: str, layout: Layout) -> None:
    if layout.cp > 1:
        raise UserError(f"{name} generates, so it takes no cp; give those ranks to dp or tp")
    if layout.zero3:
        raise UserError(f"{name} generates, so it takes no zero3; split its weights with tp or pp")
    if layout.pp > 1 and workload.uses_vllm(name):
        raise UserError(
            f"{name} has pp={layout.pp}, and vLLM generates only with pp=1; "
            "give those ranks to dp or tp, or set generation.engine=builtin"
        )
    if not workload.model_of(name).has_experts:
        return
    if workload.uses_vllm(name) and layout.ep not in (1, layout.tp):
        raise UserError(
            f"{name} has ep={layout.ep}, and vLLM divides the experts among all its tp={layout.tp} ranks; "
            "leave ep out, or set generation.engine=builtin"
        )
    if layout.tp % layout.ep:
        raise UserError(
            f"{name} generates, so its replicas keep their experts to themselves: "
            f"ep={layout.ep} must divide tp={layout.tp}"
        )


def _check_budget(workload: Workload, name: str, tokens: int) -> None:
    if not workload.takes_budget(name):
        raise UserError(
            f"{name} takes no micro_batch_tokens; only a sharded model's infer and train calls do"
        )
    least = workload.least_budget(name)
    if tokens < least:
        whole = "a full response" if workload.unit_responses(name) == 1 else "all its responses"
        raise UserError(
            f"{name}: micro_batch_tokens={tokens} cannot hold the longest prompt with {whole}; "
            f"raise it to {least}"
        )


def _check_cache(workload: Workload, name: str, layout: Layout, tokens: int) -> None:
    if workload.graph.calls[name].kind != "generate":
        raise UserError(f"{name} does not generate, so it takes no cache_tokens")
    if workload.paging.pages_for(tokens) < workload.least_pages(name, layout):
        raise UserError(
            f"{name}: cache_tokens={tokens} cannot hold the longest prompt with a full response; "
            f"raise it to {_response_tokens(workload, name, layout)}"
        )


def _response_tokens(workload: Workload, name: str, layout: Layout) -> int:
    """What the longest prompt and a full response take of the cache."""
    states = workload.state_pages(name, layout) * workload.paging.page_tokens
    return workload.lengths.max_prompt + workload.lengths.max_response + states


def cache_tokens(workload: Workload, name: str, plan: CallPlan) -> int:
    """The size of a generation replica's KV cache, which is never more than its responses can fill.

    By default the cache holds one micro-batch per stage at full length.
    """
    paging = workload.paging
    layout = plan.layout
    most_pages = int(workload.useful_pages(name, layout, plan.keep_groups))
    if plan.cache_tokens is not None:
        return min(most_pages, paging.pages_for(plan.cache_tokens)) * paging.page_tokens
    prompts, responses, _ = map(int, workload.assignment(name, layout.dp, plan.keep_groups))
    micro_batch = -(-prompts // plan.micro_batches) * -(-responses // prompts)
    in_flight = min(layout.pp, plan.micro_batches) * min(micro_batch, responses)
    tokens = in_flight * _response_tokens(workload, name, layout)
    if plan.micro_batches <= layout.pp:
        # A small cache gets spare pages, or responses would wait for pages that are only partly filled.
        tokens = max(tokens, SMALL_CACHE_BYTES // workload.cache_token_bytes(name, layout))
    return min(most_pages, paging.pages_for(tokens)) * paging.page_tokens


def kept_tokens(workload: Workload, name: str, plan: CallPlan) -> int:
    """The room that a generation replica has in host memory for its interrupted responses' caches."""
    if name != workload.kept_cache_call:
        return 0
    if plan.kept_tokens is not None:
        return plan.kept_tokens
    return room_tokens(workload, name, plan.layout, plan.keep_groups, DEFAULT_HOST_SHARE)
