"""plan.json as typed data. docs/formats.md describes it. A file that a user wrote may hold only the calls."""

import json
import zlib
from pathlib import Path

from msgspec import Struct, field
from msgspec.structs import replace

from real_hpc.core.files import read_json, write_json
from real_hpc.core.stored import Omissible, from_json, to_json
from real_hpc.planning.plans.plan import FORMAT, Plan, plan_to_json, stored_plan
from real_hpc.planning.plans.steps import TimedStep
from real_hpc.planning.plans.tool_load import ToolLoad
from real_hpc.planning.plans.workload import Workload


class CallEstimate(Struct):
    seconds: float | None = None
    peak_memory_bytes: int = 0


class RankMemory(Struct):
    """The memory of some consecutive ranks."""

    ranks: int
    static_bytes: int
    """What stays on each of these ranks between calls."""
    peak_bytes: int


class AssumedLengths(Struct):
    mean_prompt: float
    mean_response: float
    max_prompt: int
    max_response: int


class AssumedDrafts(Struct):
    draft_tokens: int
    accepted_tokens: float
    parameters: int
    is_named: bool
    """Whether the drafter is the one in `generation.drafter`."""


class Estimate(Struct):
    """Without a profile, only memory is estimated."""

    iteration_seconds: float | None = None
    plan_checksum: int | None = field(name="of_calls", default=None)
    """Shows whether the calls were edited after the estimate was made."""
    peak_memory_bytes: int = 0
    host_memory_bytes: int = 0
    connection_bytes: int = 0
    """The most that the CUDA context and NCCL take of a device."""
    memory_limit_bytes: int | None = None
    devices: int = 0
    tokens_per_iteration: float = 0.0
    calls: dict[str, CallEstimate] = {}
    memory: list[RankMemory] = []
    profile_basis: Omissible[str] = field(name="profile", default=None)
    device_name: Omissible[str] = field(name="device", default=None)
    device_memory_bytes: Omissible[int] = None
    timeline: Omissible[list[TimedStep]] = None
    lower_bound_seconds: Omissible[float] = None
    lengths: Omissible[AssumedLengths] = None
    iterations: Omissible[int] = None
    evaluation_seconds: Omissible[float] = None
    evaluations: Omissible[int] = None
    """The number of evaluations in the whole run."""
    tools: Omissible[ToolLoad] = None
    dropped_share: Omissible[float] = None
    equal_share: Omissible[float] = None
    """The share of groups that training is expected to skip, if it can skip any."""
    drafts: Omissible[AssumedDrafts] = None
    expert_skew: Omissible[float] = None
    first_iteration_seconds: Omissible[float] = None
    """The first iteration takes longer than the others if it also fills the rollout queue."""

    @property
    def all_evaluation_seconds(self) -> float:
        return (self.evaluations or 0) * (self.evaluation_seconds or 0.0)

    @property
    def static_share(self) -> float | None:
        """The share of all devices' memory that stays in use between calls."""
        total = self.devices * (self.device_memory_bytes or 0)
        return sum(part.ranks * part.static_bytes for part in self.memory) / total if total else None


class Baseline(Struct):
    iteration_seconds: float | None = None
    peak_memory_bytes: int | None = None
    fits: bool = False


class GraphOutline(Struct):
    """Lets a report draw the graph without importing the algorithm."""

    levels: list[list[str]]
    parents: dict[str, dict[str, list[str]]] = field(name="data")
    version_edges: list[list[str]] = field(name="versions")


class SearchEffort(Struct):
    plans_tried: int
    seconds: float


class PlanDocument(Struct):
    plan: Plan = field(name="calls", default_factory=dict)
    estimate: Estimate = field(default_factory=Estimate)
    baselines: dict[str, Baseline] = {}
    graph: Omissible[GraphOutline] = None
    search: Omissible[SearchEffort] = None

    @property
    def needs_kernels_in_order(self) -> bool:
        """Training hides tp's traffic only with one queue of kernels, and ZeRO-3's only with several."""
        trainers = {name for name, _ in self.graph.version_edges} if self.graph else self.plan
        layouts = [call.layout for name, call in self.plan.items() if name in trainers]
        return any(each.tp > 1 for each in layouts) and not any(each.zero3 for each in layouts)

    @staticmethod
    def read(path: Path, workload: Workload | None = None) -> "PlanDocument":
        """To run or price the plan, give the workload: an edited file may leave out what it implies."""
        stored = read_json(path, newest_format=FORMAT)
        document = from_json(PlanDocument, stored | {"calls": None}, path)
        document.plan = stored_plan(stored, path, workload)
        return document

    def write(self, path: Path) -> None:
        stored = to_json(replace(self, plan={})) | {"calls": plan_to_json(self.plan)}
        write_json(path, {"format": FORMAT} | stored)


def plan_checksum(plan: Plan) -> int:
    return zlib.crc32(json.dumps(plan_to_json(plan), sort_keys=True).encode())
