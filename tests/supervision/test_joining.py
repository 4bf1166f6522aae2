"""How ranks meet and part, what they check before they train, and what they can do without."""

import os
import time
from datetime import timedelta
from pathlib import Path
from unittest.mock import Mock, patch

import pytest
import torch.distributed as dist

from benchmarks.common import planned_experiment
from real_hpc.backend.device import DeviceMemory, SideCopier
from real_hpc.backend.signed_store import SignedStore, Signer, StoreAddress
from real_hpc.core.config import Config, LoggingConfig
from real_hpc.core.errors import UserError
from real_hpc.core.identity import RankIdentity
from real_hpc.core.run_folder import RunFolder
from real_hpc.experiment import Experiment
from real_hpc.jobs import doctor
from real_hpc.metrics.dashboards import Dashboards
from real_hpc.planning.adapt import free_memory
from real_hpc.planning.adapt.replanning import plan_with_more_margin
from real_hpc.planning.estimate.vllm import ASLEEP_BYTES
from real_hpc.planning.search.planner import describe_plan, fixed_plan
from real_hpc.runtime import control
from real_hpc.supervision.state import Attempt
from tests.support.ranks import CONTEXT, Execution, on_ranks, wait_for_all, wait_until
from tests.support.runs import logs_of, metrics_of, prepare, tiny

KEY = b"the job's key"
NAMES_IN_USE = ("0//cpu//0/0", "0//cpu//0/1", "ready to leave/1", "all may leave")
"""Those of gloo's addresses, and ours."""
MOMENT = timedelta(seconds=0.05)


def test_a_value_that_the_job_did_not_sign_is_absent():
    shared = dist.HashStore()
    ours = SignedStore(shared, KEY)
    ours.set("first", b"address 1")
    signed_first = shared.get(Signer(KEY).hidden("first"))
    for forged in (b"", b"address 2", signed_first):
        shared.set("second", forged)
        shared.set(Signer(KEY).hidden("second"), forged)
        assert not ours.check(["second"])
        with pytest.raises(dist.DistStoreError, match="not signed by this job"):
            ours.wait(["second"], MOMENT)
    ours.set("second", b"address 2")
    assert [ours.get("first"), ours.get("second")] == [b"address 1", b"address 2"]


def test_groups_share_no_values_and_torch_s_other_operations_work():
    """On GPUs, vLLM's symmetric memory reads several values at once, and uses the store's barrier."""
    shared = dist.HashStore()
    job = StoreAddress("127.0.0.1", 1, KEY.hex())
    addresses = (job, job.for_group("a"), job.for_group("b"))
    stores = [SignedStore(shared, bytes.fromhex(address.key)) for address in addresses]
    in_torch = dist.PrefixStore("group", stores[1])
    in_torch.multi_set(["first", "second"], [b"\xff\x00", b"2"])
    assert in_torch.multi_get(["first", "second"]) == [b"\xff\x00", b"2"]
    in_torch.barrier("all", 1, MOMENT)
    assert [store.check(["group/first"]) for store in stores] == [False, True, False]
    assert in_torch.delete_key("first") and not in_torch.check(["first"])


def _meet_and_part(path, rank):
    """Rank 0 plays a stranger too. Rank 1's last barrier ends late, as if a message were still on its way."""
    config = Config()
    config.cluster.device = "cpu"
    config.runtime.startup_seconds = 60
    serve = control.serve

    def serve_and_plant(*arguments):
        with patch.object(control, "write_record") as publish:
            store = serve(*arguments)
        key = bytes.fromhex(publish.call_args.args[1].key)
        for name in NAMES_IN_USE:
            for planted in (name, f"groups/{name}", Signer(key).hidden(name)):
                store.set(planted, "a stranger's address")
        control.write_record(*publish.call_args.args)
        return store

    control.serve = serve_and_plant
    identity = RankIdentity(RunFolder(path), "job", rank, rank, 2, True)
    device, store = control.join_ranks(identity, config)
    barrier = control.barrier

    def late_barrier(device):
        barrier(device)
        time.sleep(1)
        Path(path, "late").touch()

    control.barrier = late_barrier if rank else barrier
    alarms = []
    control.leave_ranks(device, alarms.append)
    os._exit(0 if alarms and Path(path, "late").exists() else 1)


def test_ranks_meet_despite_a_stranger_s_values_and_none_leaves_before_all_are_through(tmp_path):
    ranks = [CONTEXT.Process(target=_meet_and_part, args=(tmp_path, rank)) for rank in range(2)]
    for rank in ranks:
        rank.start()
    assert wait_for_all(ranks, 100) == [0, 0]


def test_rank_0_counts_vllm_s_processes_against_its_limit_on_open_files(tmp_path):
    config = Config()
    config.generation.engine = "vllm"
    identity = RankIdentity(RunFolder(tmp_path), "job", 0, 0, 512, False)
    with (
        patch.object(control, "allow_most_open_files", return_value=1024),
        pytest.raises(UserError, match="each of 1024 processes.*LimitNOFILE"),
    ):
        control.join_ranks(identity, config)


def _check_rescue(device, path, copies_wait):
    if copies_wait:
        SideCopier.pieces = lambda *_: time.sleep(100)
        doctor.RESCUE_PATIENCE = timedelta(seconds=1)
    identity = RankIdentity(RunFolder(path), "job", dist.get_rank(), dist.get_rank(), 2, True)
    store = (control.connect if identity.rank else control.serve)(identity, timedelta(seconds=60))
    try:
        doctor.check_rescue(device, SignedStore(store, KEY))
    except UserError as error:
        control.barrier(device)  # The other rank is still in it.
        return str(error)


def test_doctor_finds_a_copy_that_waits_behind_a_stuck_collective(tmp_path, device):
    assert on_ranks(2, device, _check_rescue, str(tmp_path / "free"), False) == [None, None]
    assert (
        "CUDA_DEVICE_MAX_COPY_CONNECTIONS"
        in on_ranks(2, device, _check_rescue, str(tmp_path / "held"), True)[0]
    )


def _warnings_of_free_memory(device, unplanned_bytes):
    """The device is just large enough for a plan that generates with vLLM."""
    job = "algorithm=grpo model@actor=llama3_8b reward.function=gsm8k cluster=dgx_h100 generation.engine=vllm"
    experiment = planned_experiment(*job.split(), "plan=symmetric", "batch_size=8")
    workload = experiment.workload
    document = describe_plan(fixed_plan(experiment.config.plan, workload), workload, None, None)
    estimate = document.estimate
    memory = DeviceMemory(
        estimate.peak_memory_bytes / 0.95, estimate.connection_bytes + ASLEEP_BYTES + unplanned_bytes
    )
    attempt = Attempt(experiment.folder, "job", 0, 0, 1, True, "execute", "job")
    with patch.multiple(free_memory, measure_memory=lambda device: memory, warn=(warn := Mock())):
        assert not free_memory.replan_if_short_of_memory(attempt, experiment, document, None, device)
    return warn.call_count


@pytest.mark.parametrize("unplanned_bytes, warnings", [(0, 0), (ASLEEP_BYTES, 1)])
def test_the_memory_of_a_sleeping_vllm_counts_once(unplanned_bytes, warnings):
    assert on_ranks(1, "cpu", _warnings_of_free_memory, unplanned_bytes) == [warnings]


def test_a_given_plan_is_not_replaced_when_it_runs_out_of_memory_before_loading(assets, tmp_path):
    folder = prepare(tmp_path / "run", tiny(assets, "sft"))
    folder.too_large.parent.mkdir(exist_ok=True)
    folder.too_large.touch()
    with pytest.raises(UserError, match="never replaced"):
        plan_with_more_margin(
            Attempt(folder, "job", 0, 0, 1, True, "execute", "job"), Experiment.load(folder), None
        )
    assert not folder.too_large.exists()


@pytest.mark.slow
def test_a_run_goes_on_and_saves_when_the_process_of_wandb_has_ended(assets, tmp_path):
    settings = [*tiny(assets, "sft"), "iterations=100000", "logging.wandb_project=trial"]
    folder = prepare(tmp_path / "run", settings)
    job = Execution(folder)
    try:
        wait_until(folder.metrics.exists)
        [service] = [
            child for child in job.worker(0).children(recursive=True) if "wandb-core" in child.name()
        ]
        service.terminate()
        wait_until(lambda: "Weights & Biases failed" in logs_of(folder) or folder.failure.exists())
    finally:
        job.processes[0].terminate()
        assert job.wait() == [0], logs_of(folder)
    assert folder.saved_iteration() == metrics_of(folder, "iteration")[-1]
    assert not folder.failure.exists()


def test_a_tensorboard_that_cannot_write_is_dropped(tmp_path, capsys):
    (tmp_path / "tensorboard").write_text("not a folder")
    dashboards = Dashboards(LoggingConfig(), tmp_path, 0)
    dashboards.send(1, {"loss": 1.0}, 0.0)
    dashboards.close()
    assert capsys.readouterr().err.count("TensorBoard failed") == 1
