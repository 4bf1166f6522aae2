"""The job of `real-hpc doctor`. Every rank checks the collectives, the kernels and the generation engines."""

import contextlib
import io
import sys
import threading
from datetime import timedelta
from typing import TYPE_CHECKING

from real_hpc.backend.environment import export_defaults
from real_hpc.core.errors import UserError
from real_hpc.core.run_folder import RunFolder
from real_hpc.core.stored import read_record, write_record
from real_hpc.jobs.files import DoctorReport, EngineRequest
from real_hpc.supervision.state import Attempt
from real_hpc.supervision.worker_side import WorkerState, fail

if TYPE_CHECKING:
    import torch

    from real_hpc.parallel.groups import ProcessGroups

STUCK_SECONDS = 0.5
RESCUE_PATIENCE = timedelta(seconds=20)
ENGINE_SECONDS = 480
"""vLLM's first start on a node compiles its kernels."""


def check_rescue(device: "torch.device", store: "torch.distributed.Store") -> None:
    """Checks that a stuck rank can save. Rank 0 delays a barrier until the others have copied a tensor."""
    import torch
    import torch.distributed as dist

    from real_hpc.backend.device import SideCopier, synchronize
    from real_hpc.runtime.control import barrier

    rank = dist.get_rank()
    copier = SideCopier(device)
    weights = torch.arange(2.0**20, device=device)
    synchronize(device)

    def rescue() -> None:
        if all(piece.equal(torch.arange(2.0**20)) for piece in copier.pieces(weights)):
            store.set(f"rescued/{rank}", "")

    barrier(device)
    if rank:
        threading.Timer(STUCK_SECONDS, rescue).start()
    else:
        try:
            store.wait([f"rescued/{other}" for other in range(1, dist.get_world_size())], RESCUE_PATIENCE)
        except dist.DistStoreError:
            raise UserError(
                "a rank that is stuck in a collective cannot copy its weights, so a fault would lose the "
                "iterations since the last checkpoint. Set CUDA_DEVICE_MAX_COPY_CONNECTIONS=8 and unset "
                "CUDA_LAUNCH_BLOCKING, or else try CUDA_DEVICE_MAX_CONNECTIONS=8"
            ) from None
    barrier(device)


def _own_replica(device: "torch.device", node_size: int) -> "ProcessGroups":
    """Returns this rank's groups. They have tp=2 if possible, so that the CUDA graphs hold collectives."""
    import torch.distributed as dist

    from real_hpc.parallel.groups import GroupFactory
    from real_hpc.parallel.layout import Layout

    tp = 1 if node_size % 2 else 2
    factory = GroupFactory(device)
    replicas = [factory.groups(Layout(first, tp=tp)) for first in range(0, dist.get_world_size(), tp)]
    [groups] = filter(None, replicas)
    return groups


def _try_bfloat16(groups: "ProcessGroups", device: "torch.device") -> DoctorReport:
    """The report collects the warnings of the kernels that fall back to a slower path."""
    import torch

    from real_hpc.backend.device import check_device_supports
    from real_hpc.backend.traits import TRAITS
    from real_hpc.planning.profiling.experts_check import check_experts
    from real_hpc.planning.profiling.fla_check import check_fla
    from real_hpc.planning.profiling.self_check import check_bfloat16

    try:
        check_device_supports(device.type, "bfloat16")
    except UserError:
        return DoctorReport()
    with contextlib.redirect_stderr(io.StringIO()) as output:
        found = check_bfloat16(groups, device)
        found += f"; experts are within {check_experts(groups, device):.1%} of plain torch"
    warnings = [line for line in output.getvalue().splitlines() if line.startswith("warning:")]
    delta_net = check_fla(device, torch.bfloat16) if TRAITS[device.type].has_triton else None
    return DoctorReport(found, warnings, delta_net=delta_net)


def _try_engines(attempt: Attempt, groups: "ProcessGroups", device: "torch.device") -> list[str]:
    from real_hpc.backend.collectives import any_rank
    from real_hpc.backend.device import DTYPES, check_device_supports
    from real_hpc.generation.vllm.engine import Placement
    from real_hpc.generation.vllm.support import installation_problem
    from real_hpc.planning.profiling.self_check import try_engines, try_speedups
    from real_hpc.runtime.control import store_address

    wanted = read_record(EngineRequest, attempt.folder.engine_request)
    check_device_supports(device.type, wanted.dtype)
    python = wanted.python or sys.executable
    problem = "generation.engine is builtin"
    if wanted.engine != "builtin":
        problem = installation_problem(python, device.type) or ""
    if problem and wanted.engine == "vllm":
        raise UserError(f"runs would use vLLM, but on this node {problem}")
    dtype = DTYPES[wanted.dtype]
    if any_rank(bool(problem), device):
        reason = problem or "another node lacks it"
        return [*try_engines(groups, device, dtype, None), f"vLLM was not tried, because {reason}"]
    store = store_address(attempt).for_group(f"vLLM from rank {groups.layout.first_rank}")
    # This job has no supervisor that would notice a vLLM process that hangs.
    seconds = ENGINE_SECONDS * (2 if wanted.speedups else 1)
    error = UserError(f"vLLM did not get through its trial in {seconds} s")
    timer = threading.Timer(seconds, fail, (attempt, error, WorkerState(), attempt.job_type))
    timer.start()
    try:
        lines = list(try_engines(groups, device, dtype, Placement(python, store)))
        if not wanted.speedups:
            return [*lines, "Drafts and FP8 were not tried, because no setting asks for them"]
        placement = Placement(python, store.for_group("with speedups"))
        return [*lines, try_speedups(groups, device, dtype, placement, **wanted.speedups)]
    finally:
        timer.cancel()


def main(folder: RunFolder) -> None:
    export_defaults()
    attempt = Attempt.from_environment(folder, "doctor")
    try:
        import torch
        import torch.distributed as dist

        from real_hpc.backend.collectives import all_gather, all_reduce, exchange, reduce_scatter
        from real_hpc.backend.signed_store import SignedStore
        from real_hpc.runtime.control import join_ranks, leave_ranks, signing_key

        config = folder.read_config()
        rank = attempt.rank
        world = attempt.world_size
        device, store = join_ranks(attempt, config)
        ranks = torch.arange(world, dtype=torch.float32, device=device)
        own = ranks[rank : rank + 1]
        summed = ranks.clone()
        gathered = torch.empty_like(ranks)
        scattered = own.clone()
        received = own.clone()
        group = dist.group.WORLD
        assert group is not None
        all_reduce(summed, group)
        all_gather(gathered, own, group)
        reduce_scatter(scattered, ranks, group)
        if world > 1:
            exchange(
                [
                    dist.P2POp(dist.isend, own, (rank + 1) % world),
                    dist.P2POp(dist.irecv, received, (rank - 1) % world),
                ]
            )
        checks = {
            "all-reduce": summed.equal(world * ranks),
            "all-gather": gathered.equal(ranks),
            "reduce-scatter": scattered.equal(world * own),
            "send": received.item() == (rank - 1) % world,
        }
        if wrong := [name for name, right in checks.items() if not right]:
            raise UserError(f"wrong results from {', '.join(wrong)}")
        check_rescue(device, SignedStore(store, signing_key(attempt)))
        groups = _own_replica(device, config.cluster.node_size)
        report = _try_bfloat16(groups, device)
        report.engines = _try_engines(attempt, groups, device)
        write_record(folder.doctor_report(rank), report)
        leave_ranks(device, lambda task: None)  # The store gives up after runtime.startup_seconds.
    except Exception as error:
        fail(attempt, error, WorkerState(), attempt.job_type)


if __name__ == "__main__":
    main(RunFolder(sys.argv[1]))
