"""An iteration as bars on ranks, and a run as a trace that Perfetto opens."""

from collections import deque
from typing import Any, NamedTuple

from real_hpc.files import read_lines
from real_hpc.plans.plan import Plan
from real_hpc.plans.steps import Step
from real_hpc.report.tables import rank_span
from real_hpc.run_folder import RunFolder

TRACED_ITERATIONS = 200


class Bar(NamedTuple):
    step: Step
    ranks: range
    start: float
    end: float


def _step(record: dict[str, Any]) -> Step:
    return Step(record["kind"], record["call"], record["source"])


def _meshes(record: dict[str, Any], plan: Plan) -> list[range]:
    """The step's own ranks come first. A record need not name them."""
    if "meshes" in record:
        return [range(first, first + size) for first, size in record["meshes"]]
    return [layout.ranks for layout in _step(record).layouts(plan)]


def bars_of(records: list[dict[str, Any]], plan: Plan) -> list[Bar]:
    """Seconds count from the first step. A transfer has a bar on each of its meshes."""
    origin = min((record["start"] for record in records), default=0.0)
    return [
        Bar(_step(record), ranks, record["start"] - origin, record["end"] - origin)
        for record in records
        for ranks in set(_meshes(record, plan))
    ]


def measured_iterations(folder: RunFolder, count: int) -> list[dict[str, Any]]:
    return list(deque(read_lines(folder.timeline), maxlen=count))


def trace_events(iterations: list[dict[str, Any]], plan: Plan) -> dict[str, Any]:
    """Chrome's trace format, with a process for each mesh and a track for each step on it."""
    origin = min(record["start"] for record in iterations[0]["steps"])
    meshes: dict[range, int] = {}
    tracks: dict[tuple[int, str], int] = {}
    events = []
    for line in iterations:
        for record in line["steps"]:
            step = _step(record)
            pid = meshes.setdefault(_meshes(record, plan)[0], len(meshes) + 1)
            tid = tracks.setdefault((pid, step.label), len(tracks) + 1000)
            times = {
                "ts": round((record["start"] - origin) * 1e6),
                "dur": round((record["end"] - record["start"]) * 1e6),
            }
            events.append(
                {
                    "ph": "X",
                    "name": step.label,
                    "cat": step.kind,
                    "pid": pid,
                    "tid": tid,
                    **times,
                    "args": {"iteration": line["iteration"]},
                }
            )
    events += [
        # Perfetto writes the pid after the name.
        {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": f"ranks {rank_span(r)}, mesh"}}
        for r, pid in meshes.items()
    ]
    events += [
        {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": label}}
        for (pid, label), tid in tracks.items()
    ]
    return {"traceEvents": events, "displayTimeUnit": "ms"}
