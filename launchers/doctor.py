"""`real-hpc doctor`: checks the installation and the cluster, then runs one short job on its devices."""

import contextlib
import dataclasses
import io
import os
import shutil
import sys
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from safetensors.torch import load_file

from real_hpc.core.config import Config
from real_hpc.core.errors import UserError
from real_hpc.core.files import last_lines, read_json, read_lines, write_atomically, write_json
from real_hpc.core.retries import growing_pauses
from real_hpc.core.run_folder import RunFolder
from real_hpc.core.stored import read_record, write_record
from real_hpc.jobs.files import DoctorReport, EngineRequest
from real_hpc.launchers import local
from real_hpc.launchers.compose import Point, compose_points
from real_hpc.launchers.folders import new_folders
from real_hpc.launchers.preflight.drafter import read_drafter
from real_hpc.launchers.preflight.engine import (
    INSTALL_ADVICE,
    is_hidden,
    require_vllm,
    resolve_python,
    setup_problem,
    vllm_only_keys,
)
from real_hpc.launchers.preflight.machines import warn_of_torch_without_cuda
from real_hpc.launchers.preflight.prepare import prepare_run
from real_hpc.launchers.preflight.settings import JOB_TYPES, resolve_defaults
from real_hpc.launchers.slurm import submission
from real_hpc.launchers.slurm.allocation import start_in_allocation, uses_current_allocation
from real_hpc.launchers.slurm.directives import job_options, job_setting
from real_hpc.launchers.slurm.queue import ask_slurm, queued_jobs
from real_hpc.launchers.slurm.scripts import render_job
from real_hpc.launchers.slurm.units import gpus_of
from real_hpc.supervision.state import read_run_state


def _versions(config: Config) -> str:
    found = []
    for requirement in map(Requirement, metadata.requires("real-hpc") or []):
        if requirement.marker is None:
            version = metadata.version(requirement.name)
            if not requirement.specifier.contains(version, prereleases=True):
                raise UserError(f"{requirement.name} is {version}; run pip install '{requirement}'")
            found.append(f"{requirement.name} {version}")
    return ", ".join([f"Python {sys.version.split()[0]}", *found[:4]])


def _devices(config: Config) -> str:
    resolve_defaults(config)
    cluster = config.cluster
    warn_of_torch_without_cuda([cluster])
    return f"{cluster.nodes} x {cluster.node_size} {cluster.device} ranks"


def _partitions(config: Config) -> str:
    cluster = config.cluster
    listing = ask_slurm("sinfo", "--all", "--noheader", "--format=%P|%a|%D|%G")
    rows = [line.split("|") for line in listing.splitlines()]
    for job_type in JOB_TYPES:
        if not (partition := job_options(config, job_type).get("partition")):
            continue  # The site chooses the partition, and `sbatch --test-only` checks the request.
        own = [row for row in rows if row[0].rstrip("*") in partition.split(",") and row[1] == "up"]
        if not own:
            known = ", ".join(sorted({row[0].rstrip("*") for row in rows}))
            raise UserError(
                f"the {job_type} stage's partition {partition} is missing or down; there are {known}"
            )
        if job_type == "execute" and sum(int(row[2]) for row in own) < cluster.nodes:
            raise UserError(f"partition {partition} has fewer than cluster.nodes={cluster.nodes} nodes")
        asks_for_gpus = job_type != "search" and job_setting(cluster, job_type, "gpu_request") != "none"
        gpus = max(gpus_of(row[3]) for row in own)
        if cluster.device == "cuda" and asks_for_gpus and gpus < cluster.node_size:
            raise UserError(
                f"partition {partition} has {gpus} GPUs per node; "
                "set cluster.partition or cluster.devices_per_node"
            )
    return ask_slurm("sinfo", "--version").strip()


def _cache(config: Config) -> str:
    probe = Path(config.profile.cache_dir, f".probe-{os.getpid()}")
    try:
        write_atomically(probe, "")
    except OSError as error:
        return f"{probe.parent}: {error.strerror}, so every run will profile again; set profile.cache_dir"
    probe.unlink()
    return f"{probe.parent} is writable"


def doctor(config: Config) -> int:
    checks: dict[str, Callable[[Config], str]] = {"versions": _versions, "devices": _devices}
    if config.cluster.launcher == "slurm":
        checks["Slurm"] = _partitions
    for name, check in (checks | {"profile cache": _cache, "short job": short_job}).items():
        try:
            print(f"ok      {name}: {check(config)}", flush=True)
        except (UserError, OSError, metadata.PackageNotFoundError) as error:
            print(f"FAILED  {name}: {error}")
            return 1
    return 0


def _trial(config: Config, folder: RunFolder, *, split: bool) -> RunFolder:
    """Prepares a tiny PPO run in float32. `split` shards its models and spreads its calls over meshes."""
    world = config.cluster.world_size
    overrides = [
        "experiment=smoke",
        "dtype=float32",
        "iterations=2",
        "optimizer.eps=1e-4",
        "logging.tensorboard=false",
        "plan=symmetric",
    ]
    trial = dataclasses.replace(
        compose_points(overrides)[0].config, cluster=config.cluster, profile=config.profile
    )
    trial.runtime.startup_seconds = 300
    trial.runtime.deterministic = config.runtime.deterministic
    for part in (folder.inputs, folder.logs):
        part.mkdir(parents=True)
    # Only the cluster's settings are the user's. All other output would be about the trial's own.
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as warnings:
        prepare_run(trial, folder)
    for line in warnings.getvalue().splitlines():
        if "cluster." in line and not split:
            print(line, file=sys.stderr)
    if split:
        two = min(2, world)
        calls = read_json(folder.plan)["calls"]
        calls["actor_generate"] = {"pp": two, "dp": world // two, "micro_batches": 2}
        sharded = {"dp": world // two, "zero3": True, "micro_batches": 2}
        calls["reference_infer"] = sharded | {"cp": two}
        calls["actor_train"] = sharded | {"tp": two, "recompute": True}
        calls["critic_train"] = {"first_rank": world - two, "pp": two, "micro_batches": 2, "offload": True}
        calls["reward_infer"] = {"first_rank": world - 1, "offload": True}
        write_json(folder.plan, {"format": 1, "calls": calls})
    return folder


def _run_trials(config: Config, first: RunFolder, second: RunFolder) -> None:
    cluster = config.cluster
    if cluster.launcher == "local":
        for job_type, folder in (("doctor", first), ("execute", first), ("execute", second)):
            ranks = local.start_ranks(
                job_type, folder, cluster, cluster.nodes, ".", local.attempt_variables()
            )
            if local.wait_for(ranks):
                return
        return
    script = first.scripts / "doctor.sbatch"
    write_atomically(
        script,
        render_job(config, first, os.getcwd(), "doctor", cluster.nodes, trial_dirs=[first.path, second.path]),
    )
    if uses_current_allocation(cluster):
        local.wait_for([start_in_allocation(script, 0, local.attempt_variables())])
        return
    others = {job_type: first.scripts / f"{job_type}.sbatch" for job_type in JOB_TYPES}
    for job_type, path in others.items():
        nodes = cluster.nodes if job_type == "execute" else 1
        write_atomically(path, render_job(config, first, os.getcwd(), job_type, nodes))
    submission.check_scripts([*others.values(), script])
    job_id = submission.submit_script(script)
    print(f"waiting for job {job_id}; Ctrl-C cancels it", flush=True)
    try:
        pauses = growing_pauses(2.0, 60.0, factor=1.3)
        while any(job.id == job_id for job in queued_jobs()):
            time.sleep(next(pauses))
    except KeyboardInterrupt:
        ask_slurm("scancel", job_id)
        raise


def _engine_request(config: Config) -> EngineRequest:
    """A launch chooses vLLM if the login node has it, so the compute nodes must then have vLLM too."""
    resolve_python(config)
    require_vllm(config)
    engine = config.generation.engine
    if engine != "builtin" and not is_hidden(config):
        problem = setup_problem(config)
        if problem and engine == "vllm":
            raise UserError(f"generation.engine=vllm: {problem}. {INSTALL_ADVICE}")
        if not problem:
            engine = "vllm"
    return EngineRequest(engine, config.generation.python, str(config.dtype), _speedups_to_try(config))


def _speedups_to_try(config: Config) -> dict[str, Any]:
    """The user's drafter would not fit the trial's small model, so the job makes one of its kind."""
    if not vllm_only_keys(config):
        return {}
    generation = config.generation
    return {
        "drafter": generation.drafter and read_drafter(generation.drafter).method,
        "draft_tokens": generation.draft_tokens,
        "quantization": generation.quantization,
        "cache_dtype": generation.cache_dtype,
    }


def _describe_kernels(config: Config, folder: RunFolder) -> str:
    """Summarises the ranks' reports after all have passed. The figures are rank 0's."""
    reports = [
        read_record(DoctorReport, folder.doctor_report(rank)) for rank in range(config.cluster.world_size)
    ]
    warnings = dict.fromkeys(line for report in reports for line in report.warnings)
    if any(report.bfloat16 is None for report in reports):
        summary = "this GPU has no bfloat16"
    else:
        summary = f"bfloat16 has {reports[0].bfloat16}"
        if config.cluster.device == "cuda" and not any("graphs" in line for line in warnings):
            summary += "; decode graphs work"
    # Nodes may have different software, so each distinct answer gets a line.
    delta_nets = dict.fromkeys(f"Qwen3.5's delta net: {each.delta_net}" for each in reports if each.delta_net)
    heading = f"Generation, with a model of two layers in {config.dtype}:"
    engines = [f"  {line}" for line in reports[0].engines]
    return "\n        ".join([summary, *warnings, *delta_nets, heading, *engines])


def short_job(config: Config) -> str:
    config.algorithm.name = "doctor"
    engines = _engine_request(config)
    with new_folders([Point("", config)]) as (root, _):
        first = _trial(config, RunFolder(root / "plain"), split=False)
        second = _trial(config, RunFolder(root / "split"), split=True)
    write_record(first.engine_request, engines)
    _run_trials(config, first, second)
    for folder in (first, second):
        state = read_run_state(folder)
        if state.failure:
            raise UserError(f"{state.failure}; see {folder.logs}")
        if not state.is_finished:
            logs = sorted(folder.logs.iterdir()) + sorted(first.logs.iterdir())  # Slurm logs to `first`.
            log_ends = [line for log in logs for line in last_lines(log)[-1:]]
            no_logs = f"the job wrote nothing to {root}; compute nodes must share that folder (set run_dir)"
            raise UserError(log_ends[0] if log_ends else no_logs)
    tokens = [[sample["response_ids"] for sample in read_lines(folder.samples)] for folder in (first, second)]
    weights = [load_file(folder.model / "model.safetensors") for folder in (first, second)]
    gap = max(float((tensor - weights[1][name]).abs().max()) for name, tensor in weights[0].items())
    if tokens[0] != tokens[1] or not gap < 1e-4:
        raise UserError(
            f"two plans disagree (same tokens: {tokens[0] == tokens[1]}, weights differ by {gap:.2g}); "
            f"see {root}"
        )
    kernels = _describe_kernels(config, first)
    shutil.rmtree(root)
    return (
        "the folder is shared, collectives work, a stuck rank can save, "
        f"and two plans agree (weights within {gap:.1g}); {kernels}"
    )
