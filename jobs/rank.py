"""What a worker of the execute job does in each phase: it trains and exports, or it profiles again."""

import functools
import os
import threading
import time
import traceback
from datetime import timedelta
from pathlib import Path
from typing import NoReturn

import psutil
import torch

from real_hpc.backend.collectives import any_rank
from real_hpc.backend.device import device_name, is_out_of_memory, peak_memory_bytes
from real_hpc.checkpoints.export import publish_model, write_model
from real_hpc.checkpoints.reading import newest_sound_checkpoint
from real_hpc.checkpoints.saving import spare_host_bytes
from real_hpc.core.errors import PlanTooLarge, UserError, warn
from real_hpc.core.files import refresh_listing
from real_hpc.core.identity import Phase
from real_hpc.core.manifest import Manifest
from real_hpc.core.retries import scaled
from real_hpc.experiment import Experiment
from real_hpc.planning.adapt.adaptation import Adaptation, adapts
from real_hpc.planning.adapt.draft_watch import DraftWatch
from real_hpc.planning.adapt.free_memory import replan_if_short_of_memory
from real_hpc.planning.adapt.replanning import plan_with_more_margin, plan_with_new_profile, was_given
from real_hpc.planning.plans.document import PlanDocument
from real_hpc.planning.profiling.cache import all_units
from real_hpc.planning.profiling.task import run_task
from real_hpc.runtime.control import barrier, connect, join_ranks, leave_ranks
from real_hpc.runtime.master import Master
from real_hpc.runtime.messages import Channel
from real_hpc.runtime.worker import Worker
from real_hpc.supervision.deadline import Deadline
from real_hpc.supervision.state import Attempt, Mark, read_run_state
from real_hpc.supervision.worker_side import Rescuer, WorkerState, fail

MOST_PROFILING_SECONDS = 3600
"""How long profiling again may take, beyond `plan.seconds`."""


def run_rank(attempt: Attempt, state: WorkerState) -> tuple[bool, Phase]:
    """Returns whether the run is finished, and the rank's next phase. An unfinished run has been saved."""
    folder = attempt.folder
    config = attempt.folder.read_config()
    if attempt.world_size != config.cluster.world_size:
        raise UserError(
            f"the run needs {config.cluster.world_size} ranks, and {attempt.world_size} were started"
        )
    if attempt.rank == 0 and read_run_state(folder).plan_is_too_large:
        before = Experiment.load(folder)
        plan_with_more_margin(attempt, before, Deadline(attempt, before, None))
    device, store = join_ranks(attempt, config)
    refresh_listing(folder.path, folder.inputs)  # Until it joined, rank 0 may have been replacing the plan.
    experiment = Experiment.load(folder)
    document = PlanDocument.read(folder.plan, experiment.workload)
    estimate = document.estimate
    deadline = Deadline(attempt, experiment, estimate.iteration_seconds, state)
    if deadline.has_trained and any_rank(deadline.must_stop(0), device):
        leave_ranks(device, deadline.watch)
        return False, Phase.DONE
    name = device_name(device.type)
    if attempt.rank == 0 and estimate.profile_basis == "measured" and estimate.device_name != name:
        warn(f"the plan was made for {estimate.device_name}, and this is {name}")
    on_save_error = functools.partial(fail, attempt, state=state, step="the saving of a checkpoint")
    try:
        state.set_step("loading")
        checkpoint = newest_sound_checkpoint(folder, device)
        master = None
        experiment.go_on_from(checkpoint.manifest if checkpoint else Manifest(), store=attempt.rank == 0)
        spare_bytes = spare_host_bytes(experiment, estimate)
        worker = Worker(experiment, document.plan, attempt, device, checkpoint, spare_bytes, on_save_error)
        barrier(device)
        state.set_alarm(None)
        if replan_if_short_of_memory(attempt, experiment, document, deadline, device):
            leave_ranks(device, deadline.watch)
            return False, Phase.TRAIN
        if attempt.rank == 0:
            deadline.watch("the master's reading of the logs")
            # A blocked request holds its connection, so the master needs its own.
            channel = Channel(connect(attempt, timedelta(seconds=config.runtime.startup_seconds)), attempt)
            adviser = None
            # Timings decide when a plan changes, and another plan rounds differently.
            keeps_plan = config.runtime.deterministic and not config.plan.adapt
            if adapts(experiment, document) and not keeps_plan:
                startup_seconds = time.time() - psutil.Process().create_time()
                adviser = Adaptation(attempt, experiment, document, deadline, startup_seconds)
            master = Master(
                experiment,
                document,
                attempt.name,
                deadline,
                channel,
                checkpoint,
                adviser,
                on_save_error,
                DraftWatch(experiment, document.plan).observe,
            )
            threading.Thread(target=_run_master, args=(master, attempt, state), daemon=True).start()
        del checkpoint
        Rescuer(attempt, state, deadline, worker.saver, master).start()
        outcome = worker.serve(Channel(store, attempt), state.set_step)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        kind = UserError if was_given(experiment, document) else PlanTooLarge
        raise kind(_out_of_memory_message(error, estimate.peak_memory_bytes, device)) from error
    state.shared.can_rescue = False
    if outcome.finished and experiment.graph.exported_model:
        state.set_step("the export")
        _export_model(experiment, folder.checkpoints / outcome.checkpoint, attempt, device, deadline)
    leave_ranks(device, deadline.watch)
    deadline.watch("the report")
    return outcome.finished, outcome.next_phase


def _run_master(master: Master, attempt: Attempt, state: WorkerState) -> None:
    try:
        master.run()
    except BaseException as error:
        fail(attempt, error, state, "the master")


def _export_model(
    experiment: Experiment, checkpoint: Path, attempt: Attempt, device: torch.device, deadline: Deadline
) -> None:
    """All ranks call this together, and each writes some of the files."""
    draft = attempt.folder.checkpoints / f".model-{attempt.name}"
    name = str(experiment.graph.exported_model)
    write_model(experiment, name, checkpoint, draft, deadline.watch, attempt.rank, attempt.world_size)
    barrier(device)
    if attempt.rank == 0:
        deadline.watch("the export")
        publish_model(attempt.folder, draft)
        deadline.watch(None)


def _out_of_memory_message(error: BaseException, planned: int, device: torch.device) -> str:
    expected = f"the plan's estimate was {planned / 2**30:.3g} GiB" if planned else "the plan has no estimate"
    return (
        f"out of memory at a peak of {peak_memory_bytes(device) / 2**30:.3g} GiB; {expected}. "
        "Resume with a lower cluster.usable_memory or more cluster.nodes, or give this call more "
        "micro_batches, fewer cache_tokens, recompute or offload in plan.json. "
        f"The error was: {str(error).partition(chr(10))[0]}"
    )


def profile_again(attempt: Attempt, state: WorkerState) -> None:
    """All ranks measure the profile anew, and rank 0 searches with it. If that fails, the run goes on."""
    experiment = Experiment.load(attempt.folder)
    config = experiment.config
    own_profile = attempt.folder.own_profile
    deadline = Deadline(attempt, experiment, None)
    threading.Thread(
        target=_watch_profiling, args=(attempt, deadline, MOST_PROFILING_SECONDS + config.plan.seconds)
    ).start()
    try:
        device, _store = join_ranks(attempt, config)
        state.set_alarm(None)  # `_watch_profiling` keeps the time, and its time-out is not a failure.
        state.set_step("profiling")
        # The machine may be unusually slow just now, so these timings stay out of the shared cache.
        run_task(all_units(experiment), None, [own_profile], device, config.cluster.node_size)
        barrier(device)
        state.set_step("the search")
        if attempt.rank == 0:
            refresh_listing(own_profile)
            plan_with_new_profile(attempt, experiment, deadline)
        leave_ranks(device, lambda task: None)  # `_watch_profiling` serves as the alarm.
    except Exception:
        traceback.print_exc()
        _abandon_profiling(attempt, "profiling failed")


def _abandon_profiling(attempt: Attempt, reason: str) -> NoReturn:
    """Exits at once, because this rank or its peers may be inside a collective."""
    warn(f"{reason}; the run keeps its plan")
    attempt.mark_file(Mark.PROFILING_ABANDONED).touch()
    os._exit(Phase.TRAIN)


def _watch_profiling(attempt: Attempt, deadline: Deadline, seconds: float) -> NoReturn:
    end = time.monotonic() + seconds
    while deadline.has_time(0) and time.monotonic() < end and Mark.PROFILING_ABANDONED not in attempt.marks():
        time.sleep(scaled(1))
    _abandon_profiling(attempt, "profiling was cut short")
