"""A rank's life: join the others, load, serve the master, and export."""

import shutil
import threading
from datetime import timedelta
from typing import Any

import torch

from real_hpc.backend.device import DTYPES, device_name, is_out_of_memory, peak_memory_bytes
from real_hpc.errors import UserError, warn
from real_hpc.experiment import Experiment
from real_hpc.files import read_json
from real_hpc.models.export import Export
from real_hpc.plans.plan import read_plan
from real_hpc.runtime.attempt import Attempt
from real_hpc.runtime.checkpoints import Checkpoint, newest_sound_checkpoint
from real_hpc.runtime.control import Channel, barrier, connect, join_ranks
from real_hpc.runtime.master import Master
from real_hpc.runtime.supervisor import CurrentStep, fail
from real_hpc.runtime.worker import Worker
from real_hpc.shapes import ModelShape


def run_rank(attempt: Attempt, doing: CurrentStep) -> bool:
    """Return whether the run is finished. If not, it has been saved, to go on in a later job."""
    experiment = Experiment.load(attempt.folder)
    config, folder = experiment.config, attempt.folder
    if attempt.world_size != config.cluster.world_size:
        raise UserError(
            f"the run needs {config.cluster.world_size} ranks, and {attempt.world_size} were started"
        )
    plan, estimate = read_plan(folder.plan, experiment.workload), read_json(folder.plan).get("estimate") or {}
    timeout = timedelta(seconds=config.runtime.startup_seconds)
    late = TimeoutError(f"start-up took over {config.runtime.startup_seconds:g} s (runtime.startup_seconds)")
    startup = threading.Timer(config.runtime.startup_seconds, lambda: fail(attempt, late, str(doing)))
    startup.start()
    device, store = join_ranks(attempt, config)
    if (
        attempt.rank == 0
        and estimate.get("profile") == "measured"
        and estimate["device"] != device_name(device.type)
    ):
        warn(f"the plan was made for {estimate['device']}, and this is {device_name(device.type)}")
    try:
        doing.set("loading")
        checkpoint = newest_sound_checkpoint(folder, device)
        worker = Worker(experiment, plan, attempt, device, checkpoint)
        barrier(device)
        startup.cancel()
        if attempt.rank == 0:
            # A blocked request holds its connection, so the master needs its own.
            channel = Channel(connect(attempt, timeout), attempt.world_size)
            master = Master(experiment, plan, estimate.get("iteration_seconds"), attempt, channel, checkpoint)
            threading.Thread(target=_run_master, args=(master, attempt), name="master", daemon=True).start()
        del checkpoint
        outcome = worker.serve(Channel(store, attempt.world_size), doing)
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise UserError(_out_of_memory_message(error, estimate, device)) from error
        raise
    if outcome["finished"] and experiment.graph.exported_model:
        doing.set("the export")
        _export(experiment, Checkpoint(folder.checkpoints / outcome["checkpoint"]), attempt, device)
    barrier(device)  # rank 0 serves the store until all have read the last order
    return outcome["finished"]


def _run_master(master: Master, attempt: Attempt) -> None:
    try:
        master.run()
    except BaseException as error:
        fail(attempt, error, "the master")


def _out_of_memory_message(error: BaseException, estimate: dict[str, Any], device: torch.device) -> str:
    planned = estimate.get("peak_memory_bytes")
    expected = f"the plan's estimate was {planned / 2**30:.3g} GiB" if planned else "the plan has no estimate"
    return (
        f"out of memory at a peak of {peak_memory_bytes(device) / 2**30:.3g} GiB; {expected}. "
        "Resume with a lower "
        "cluster.usable_memory or more cluster.nodes, or give this call more micro_batches, "
        "fewer cache_tokens, recompute or offload "
        f"in plan.json. The allocator said: {str(error).partition(chr(10))[0]}"
    )


def _export(experiment: Experiment, checkpoint: Checkpoint, attempt: Attempt, device: torch.device) -> None:
    """Ranks share out the files. The folder takes its name only when it is whole."""
    folder, name = experiment.folder, str(experiment.graph.exported_model)
    shape = experiment.workload.shapes[name]
    assert isinstance(shape, ModelShape)
    export, draft = (
        Export(shape, DTYPES[str(experiment.config.dtype)]),
        folder.checkpoints / f".model-{attempt.name}",
    )
    draft.mkdir(exist_ok=True)
    for file_name in list(export.files)[attempt.rank :: attempt.world_size]:
        export.write_weights(draft, file_name, checkpoint.reader(name))
    barrier(device)
    if attempt.rank == 0:
        export.write_description(draft, experiment.inputs.models[name].config, folder.tokenizer())
        earlier = folder.checkpoints / ".earlier-model"
        if folder.model.exists():
            folder.model.rename(earlier)
        draft.rename(folder.model)
        shutil.rmtree(earlier, ignore_errors=True)
