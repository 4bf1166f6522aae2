"""A plan: each call's devices and layout. Reads, checks and writes plan.json."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from real_hpc.errors import UserError, suggestion
from real_hpc.files import read_json
from real_hpc.plans.workload import Workload
from real_hpc.sharding import Layout

FORMAT = 1
SMALL_CACHE_BYTES = 2**31


@dataclass(frozen=True)
class CallPlan:
    first_rank: int = 0
    dp: int = 1
    tp: int = 1
    pp: int = 1
    micro_batches: int = 1
    """A replica's share of a call, or of a minibatch, is cut into this many."""
    recompute: bool = False
    offload: bool = False
    """A frozen model's weights, or a trained model's optimizer state, wait on the host when idle."""
    cache_tokens: int | None = None
    """The size of one generation replica's KV cache. Without it, `micro_batches` sets the size."""

    @property
    def layout(self) -> Layout:
        return Layout(self.first_rank, self.dp, self.tp, self.pp)


Plan = dict[str, CallPlan]


def plan_to_json(plan: Plan) -> dict[str, Any]:
    return {
        name: {key: value for key, value in dataclasses.asdict(call).items() if value is not None}
        for name, call in plan.items()
    }


def plan_from_json(calls: Any) -> Plan:
    if not isinstance(calls, dict) or not all(isinstance(call, dict) for call in calls.values()):
        raise UserError('"calls" must map each call\'s name to its layout')
    return {name: _call_from_json(name, settings) for name, settings in calls.items()}


def _call_from_json(name: str, settings: dict[str, Any]) -> CallPlan:
    defaults, values = dataclasses.asdict(CallPlan(cache_tokens=1)), {}  # these are also the least values
    for key, value in settings.items():
        if key == "cache_tokens" and value is None:
            continue
        if key not in defaults:
            raise UserError(f"{name} has an unknown key {key!r}.{suggestion(key, defaults)}")
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not type(defaults[key]) or value < defaults[key]:
            wanted = "true or false" if defaults[key] is False else f"a whole number from {defaults[key]}"
            raise UserError(f"{name}.{key} must be {wanted}, not {value!r}")
        values[key] = value
    return CallPlan(**values)


def read_plan(path: Path, workload: Workload) -> Plan:
    document = read_json(path, newest_format=FORMAT)
    try:
        plan = plan_from_json(document.get("calls"))
        check_plan(plan, workload)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return {name: plan[name] for name in workload.graph.calls}


def check_plan(plan: Plan, workload: Workload) -> None:
    calls = workload.graph.calls
    if unknown := [name for name in plan if name not in calls]:
        raise UserError(f"the algorithm has no call {unknown[0]}; its calls are {', '.join(calls)}")
    if missing := [name for name in calls if name not in plan]:
        raise UserError(f"the plan has no layout for {', '.join(missing)}")
    for name, call in plan.items():
        if call.layout.ranks.stop > workload.world_size:
            raise UserError(
                f"{name} uses ranks {call.first_rank} to {call.layout.ranks[-1]}, but the cluster has "
                f"{workload.world_size}; change the plan, cluster.nodes or cluster.devices_per_node"
            )
        if reason := workload.shape_of(name).why_not(call.tp, call.pp):
            raise UserError(f"{name}: {reason}")
        if call.cache_tokens is not None:
            _check_cache(workload, name, call.cache_tokens)


def _check_cache(workload: Workload, name: str, tokens: int) -> None:
    if workload.graph.calls[name].kind != "generate":
        raise UserError(f"{name} does not generate, so it takes no cache_tokens")
    lengths, paging = workload.lengths, workload.paging
    if paging.pages_for(tokens) < workload.pages_for_group(1):
        raise UserError(
            f"{name}: cache_tokens={tokens} cannot hold the longest prompt with a full response; "
            f"raise it to {lengths.max_prompt + lengths.max_response}"
        )


def cache_tokens(workload: Workload, name: str, plan: CallPlan) -> int:
    """The size of a generation replica's KV cache, which is never more than its responses can fill.

    By default it holds one micro-batch per stage at full length.
    """
    responses, lengths, paging = workload.graph.calls[name].responses, workload.lengths, workload.paging
    prompts = -(-workload.batch_size // plan.dp)
    most = workload.useful_pages(name, prompts, plan.pp) * paging.page_tokens
    if plan.cache_tokens is not None:
        return min(most, paging.pages_for(plan.cache_tokens) * paging.page_tokens)
    in_flight = min(plan.pp, plan.micro_batches) * -(-prompts // plan.micro_batches) * responses
    tokens = in_flight * (lengths.max_prompt + lengths.max_response)
    if plan.micro_batches <= plan.pp:
        # Part-filled pages would make short responses wait. A large cache has no room to make up for them.
        tokens = max(tokens, SMALL_CACHE_BYTES // workload.cache_token_bytes(name, plan.tp, plan.pp))
    return min(most, paging.pages_for(tokens) * paging.page_tokens)
