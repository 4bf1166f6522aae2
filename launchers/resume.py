"""`real-hpc resume` continues a run from its last checkpoint, with the same plan if possible."""

import copy
import fcntl
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager, suppress
from pathlib import Path
from typing import Any

from real_hpc.checkpoints.export import keep_earlier_model
from real_hpc.checkpoints.model_readers import check_source, needs_source
from real_hpc.checkpoints.reading import lost_checkpoints_message
from real_hpc.core.config import ClusterConfig, Config
from real_hpc.core.errors import UserError, warn
from real_hpc.core.files import file_digest, last_records
from real_hpc.core.periods import Changes
from real_hpc.core.run_folder import RunFolder, runs_in
from real_hpc.data.tokenizer_loading import load_tokenizer
from real_hpc.experiment import Experiment
from real_hpc.inputs import Inputs, code_of
from real_hpc.launchers.chain import queue, run_and_wait
from real_hpc.launchers.compose import override_config
from real_hpc.launchers.folders import remove_entry
from real_hpc.launchers.job_list import jobs_for
from real_hpc.launchers.launch_record import jobs_in_queue, launch_record, queue_for
from real_hpc.launchers.preflight.agent import check_agent_settings, try_agent
from real_hpc.launchers.preflight.code_copy import renew_copy
from real_hpc.launchers.preflight.drafter import find_drafter
from real_hpc.launchers.preflight.engine import choose_engine, require_vllm, resolve_python
from real_hpc.launchers.preflight.machines import describe_machines
from real_hpc.launchers.preflight.new_rows import describe_new_rows, named_splits, remove_earlier_rows
from real_hpc.launchers.preflight.next_period import (
    PERIOD_KEYS,
    begin_period,
    changed_settings,
    changes_after_short_batch,
    mean_response_so_far,
    period_changes,
    update_stored_inputs,
)
from real_hpc.launchers.preflight.prepare import plan_before_queueing
from real_hpc.launchers.preflight.reward_trial import try_reward_functions
from real_hpc.launchers.preflight.secrets import refuse_secrets
from real_hpc.launchers.preflight.settings import resolve_defaults
from real_hpc.launchers.preflight.tools import compare_schemas, load_tools, try_tools
from real_hpc.launchers.preflight.unused_settings import check_settings_are_used
from real_hpc.launchers.slurm.queue import QueuedJob
from real_hpc.launchers.status import describe_unsaved, is_active
from real_hpc.models.fingerprints import restamped
from real_hpc.planning.plans.document import Estimate, PlanDocument, plan_checksum
from real_hpc.planning.plans.tool_load import tool_load_of
from real_hpc.planning.profiling.cache import cached_profile
from real_hpc.planning.search.feasibility import NoFit, check_work_fits_job
from real_hpc.planning.search.planner import describe_plan
from real_hpc.report.progress import iterations_done, read_estimate
from real_hpc.supervision.restarts import log_resume
from real_hpc.user_code.loading import using_copy

NextPlan = tuple[bool, PlanDocument | None]
"""Whether plan.json is kept, and its replacement unless a search is to write that."""

# These settings leave the stored data, the models and the saved state valid.
_MAY_CHANGE = (
    "iterations",
    "epochs",
    "cluster.",
    "plan.",
    "profile.",
    "checkpoint.",
    "evaluation.",
    "export.",
    "logging.",
    "runtime.",
    "optimizer.",
    "reward.timeout_seconds",
    "reward.workers",
    "reward.concurrency",
    "reward.retries",
    "reward.trial",
    "reward.score_early",
    "rollout.max_rounds",
    "tools.timeout_seconds",
    "tools.workers",
    "tools.trial",
    "agent.timeout_seconds",
    "agent.workers",
    "agent.settle_seconds",
)
# These settings change what vLLM takes of a device.
_ENGINE_SIZES = {"generation.draft_tokens", "generation.quantization", "generation.cache_dtype"}
_FIXED = ("algorithm.name", "algorithm.file", "data.chat_template")


class _StillRunning(UserError):
    """A job still uses the run's folder."""


def _report_changed_inputs(experiment: Experiment) -> None:
    """Warns of changed data files, and checks the models' files against their fingerprints."""
    for file in (file for summary in experiment.inputs.data.values() for file in summary.files):
        if file.sha256 and file_digest(file.source) != file.sha256:
            warn(
                f"{file.source} has changed since the run began; "
                "the run continues with its own copy of the earlier rows, unless you name the file again"
            )
    for name, source in experiment.inputs.models.items():
        is_saved = name in experiment.graph.trainers and bool(experiment.folder.saved_checkpoints())
        fingerprint = source.fingerprint
        if source.folder and needs_source(name, source, is_saved=is_saved):
            # With fresh stamps, the ranks need not hash files that were only copied or touched.
            fingerprint = restamped(source.folder, fingerprint)
        # This check comes last, so that it notices a change during the hashing.
        check_source(name, source, is_saved=is_saved)
        source.fingerprint = fingerprint


def _plan_inputs(cluster: ClusterConfig) -> tuple[Any, ...]:
    """The cluster's settings whose change needs a new plan."""
    return cluster.nodes, cluster.node_size, cluster.device, cluster.device_memory_gb, cluster.usable_memory


def _new_config(stored: Experiment, overrides: list[str], keys: set[str], config_dir: str | None) -> Config:
    folder = stored.folder
    if not stored.inputs.data:
        raise UserError(
            f"{folder.path} holds only a plan; run it with `real-hpc run ... plan.file={folder.plan}`"
        )
    # Giving `iterations` or `epochs` clears the other.
    cleared = ["iterations=null", "epochs=null"] if keys & {"iterations", "epochs"} else []
    config = override_config(stored.config, cleared + overrides, config_dir)
    refuse_secrets(config, stored.config)
    if "batch_size" in keys and "tokens_per_iteration" not in keys:
        config.tokens_per_iteration = None
    if config.generation.engine == "auto":  # A run keeps its engine.
        config.generation.engine = stored.config.generation.engine
    resolve_defaults(config)
    if "generation.python" in keys:
        resolve_python(config)
    changed = changed_settings(stored.config, config)
    if fixed := [key for key in changed if not key.startswith(_MAY_CHANGE + PERIOD_KEYS) or key in _FIXED]:
        raise UserError(
            f"{fixed[0]} cannot change in the middle of a run; start a new one, "
            "with actor.path set to this run's model/"
        )
    return config


def _renew_drafter(stored: Experiment, config: Config, inputs: Inputs) -> bool:
    """Returns whether it is another drafter. New weights in its folder are taken: they change no token."""
    earlier = inputs.drafter
    if stored.graph.generates:
        require_vllm(config)
    has_same_name = config.generation.drafter == stored.config.generation.drafter
    tokenizer = load_tokenizer(str(stored.folder.tokenizer())) if config.generation.drafter else None
    inputs.drafter = find_drafter(
        config, stored.graph, inputs.models, tokenizer, earlier if has_same_name else None
    )
    return inputs.drafter != earlier


def _changed_experiment(
    stored: Experiment, config: Config, inputs: Inputs, keys: set[str], code_changes: Changes
) -> tuple[Experiment, bool]:
    """Returns the run with its overrides, checked but not yet stored, and whether it needs a new plan."""
    folder = stored.folder
    changed = changed_settings(stored.config, config)
    plan_keys = [key for key in keys if key.split(".")[0] == "plan" and key != "plan.adapt"]
    replan = bool(plan_keys) or _plan_inputs(config.cluster) != _plan_inputs(stored.config.cluster)
    if replan and "plan.file" not in plan_keys:
        config.plan.file = None
    if _renew_drafter(stored, config, inputs) or _ENGINE_SIZES & set(changed):
        replan = True
        inputs.memory_cap_bytes = None
        inputs.measured_accepted_tokens = None
    other_changes = code_changes | changes_after_short_batch(stored, config)
    if other_changes or period_changes(stored.config, config) or named_splits(stored.config, config, keys):
        replan |= begin_period(stored, config, inputs, keys, other_changes)
    describe_machines(config, inputs, contact_slurm=True)
    if _plan_inputs(config.cluster) != _plan_inputs(stored.config.cluster):
        inputs.memory_cap_bytes = None
    if "plan.dropped_share" in plan_keys:
        inputs.measured_dropped_share = None
    if "plan.equal_share" in plan_keys:
        inputs.measured_equal_share = None
    if "plan.expert_skew" in plan_keys:
        inputs.measured_expert_skew = None
    if "plan.accepted_tokens" in plan_keys:
        inputs.measured_accepted_tokens = None
    changes_workers = {"reward.workers", "reward.concurrency"} & set(changed)
    if "plan.reward_seconds" in plan_keys or changes_workers or code_changes:
        inputs.measured_function_seconds = None
    if replan and config.has_episodes and "lengths.from_run" not in keys:
        inputs.measured_tools = tool_load_of(last_records(folder.metrics)[-10:]) or inputs.measured_tools
    if inputs.measured_tools and any(key.startswith(("plan.tool_", "lengths.mean_prompt")) for key in keys):
        inputs.earlier_tools = inputs.measured_tools
        inputs.measured_tools = None
    if any(key.startswith("lengths.") for key in keys):
        inputs.measured_response = inputs.measured_shape = None
    elif replan and not config.data.synthetic and last_records(folder.metrics):
        inputs.measured_response = mean_response_so_far(folder, config)
    experiment = Experiment(folder, config, inputs)
    saved = folder.saved_iteration()
    if experiment.iterations < saved:
        raise UserError(f"iterations={experiment.iterations} is fewer than the {saved} that are done")
    check_settings_are_used(experiment, keys)
    if saved and "evaluation.at_start" in changed and config.evaluation.at_start:
        warn("evaluation.at_start is not used, because training has begun")
    return experiment, replan


def _check_again(experiment: Experiment, replan: bool, reward_trials: set[str]) -> None:
    """The user's code, vLLM, the checkpoints and the time limit may all have changed since the launch."""
    folder = experiment.folder
    inputs = experiment.inputs
    if (folder.model.exists() or folder.finished.exists()) and not folder.saved_checkpoints():
        raise UserError(lost_checkpoints_message(folder))
    choose_engine(experiment)
    check_agent_settings(experiment.config, experiment.graph)
    try_agent(experiment)
    if experiment.config.reward.function or experiment.config.tools.are_on:
        tokenizer = load_tokenizer(str(folder.tokenizer()))
        if experiment.config.tools.are_on:
            compare_schemas(inputs.tools or [], load_tools(experiment.config) or [])
        try_reward_functions(experiment, tokenizer, reward_trials, try_tools(experiment, tokenizer))
    if not replan and (recent := last_records(folder.metrics)[-10:]):
        fastest = min(line["seconds"] for line in recent)
        check_work_fits_job(Estimate(fastest), inputs.job_minutes, knows_lengths=True)
    elif not replan:
        check_work_fits_job(read_estimate(folder), inputs.job_minutes, experiment.knows_lengths)


def _next_plan(experiment: Experiment, replan: bool) -> NextPlan:
    folder = experiment.folder
    if replan or not folder.plan.exists():
        return False, plan_before_queueing(experiment)
    document = PlanDocument.read(folder.plan, experiment.workload)
    plan = document.plan
    if document.estimate.plan_checksum == plan_checksum(plan):
        return True, None
    profile = cached_profile(experiment)
    return False, describe_plan(plan, experiment.workload, profile, experiment.memory_limit_bytes(profile))


def _store(experiment: Experiment, keeps_plan: bool, document: PlanDocument | None) -> None:
    folder = experiment.folder
    if folder.plan.exists() and not keeps_plan:
        folder.plan.rename(folder.earlier_plan())
    if document is not None:
        document.write(folder.plan)
    folder.make_parts()
    update_stored_inputs(experiment)
    describe_new_rows(experiment)
    experiment.save()
    remove_earlier_rows(experiment)
    if experiment.period.changes and experiment.period.iteration == folder.saved_iteration():
        print(f"A new stage begins {experiment.period}")
    if iterations_done(folder) > folder.saved_iteration():
        print(f"{folder.path.name}: {describe_unsaved(folder.saved_iteration(), iterations_done(folder))}")
        if folder.finished.exists():
            keep_earlier_model(folder)  # Its checkpoint is gone, so the run goes on from other weights.
    log_resume(folder)
    for entry in folder.state.iterdir():
        if entry.name != "resume.lock":
            remove_entry(entry)


@contextmanager
def _resume_lock(folders: list[RunFolder]) -> Iterator[None]:
    with ExitStack() as stack:
        for folder in folders:
            folder.state.mkdir(exist_ok=True)
            lock = stack.enter_context((folder.state / "resume.lock").open("w"))
            # Some cluster file systems have no locks. There, the job's claim on the folder still protects it.
            with suppress(OSError):
                try:
                    fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except (BlockingIOError, PermissionError):
                    raise UserError(f"{folder.path} is being resumed by another command") from None
        yield


def _check_is_idle(folder: RunFolder, queued: list[QueuedJob]) -> None:
    if is_active(folder, queued):
        raise _StillRunning(f"{folder.path} is still running; wait, or run `real-hpc cancel {folder.path}`")
    record = launch_record(folder)
    profile = record.jobs.get("profile")
    if profile and Path(profile.folder) == folder.path and jobs_in_queue(record, "profile", queued):
        raise _StillRunning(
            f"{folder.path} holds the files of the sweep's profile job; wait until that has ended"
        )


def _due_work(
    folder: RunFolder,
    overrides: list[str],
    config_dir: str | None,
    reward_trials: set[str],
    *,
    new_code: bool,
) -> tuple[Experiment, NextPlan] | None:
    """Checks one run, and stores nothing but a copy of its code. Returns None if it has no work left."""
    keys = {override.lstrip("+").partition("=")[0] for override in overrides}
    stored = Experiment.load(folder)
    config = _new_config(stored, overrides, keys, config_dir)
    inputs = copy.deepcopy(stored.inputs)
    code_changes = renew_copy(folder, config, inputs, new_code=new_code)
    # The user's code may open files in the folder that its jobs start in.
    work_dir = inputs.work_dir if Path(inputs.work_dir).is_dir() else "."
    with chdir(work_dir), using_copy(code_of(folder, inputs)):
        experiment, replan = _changed_experiment(stored, config, inputs, keys, code_changes)
        done = iterations_done(folder)
        goes_back = bool(overrides or code_changes) and 0 < folder.saved_iteration() < done
        if folder.finished.exists() and experiment.iterations <= done and not goes_back:
            return None
        _check_again(experiment, replan, reward_trials)
        _report_changed_inputs(experiment)
        return experiment, _next_plan(experiment, replan)


def prepare_resume(
    folders: list[RunFolder], overrides: list[str], config_dir: str | None = None, *, new_code: bool = False
) -> list[Experiment]:
    """Checks all runs, and then stores their new settings. Returns the runs that have work left."""
    due = []
    left_out: dict[str, UserError] = {}
    reward_trials = set[str]()
    queued = queue_for(folders)
    for folder in folders:
        try:
            _check_is_idle(folder, queued)
            if work := _due_work(folder, overrides, config_dir, reward_trials, new_code=new_code):
                due.append(work)
        except UserError as error:
            if len(folders) == 1:
                raise
            if not isinstance(error, _StillRunning | NoFit):
                raise UserError(f"{folder.path.name}: {error}") from None
            left_out[folder.path.name] = error
    for name, reason in left_out.items():
        warn(f"{name} is not resumed, and keeps its settings and its code: {reason}")
    if not due and any(isinstance(reason, NoFit) for reason in left_out.values()):
        raise UserError("no point of the sweep can be resumed now")
    for experiment, next_plan in due:
        _store(experiment, *next_plan)
    return [experiment for experiment, _ in due]


def resume(path: Path, overrides: list[str], config_dir: str | None = None, *, new_code: bool = False) -> int:
    folders = list(runs_in(path).values())
    with _resume_lock(folders):
        jobs = jobs_for(prepare_resume(folders, overrides, config_dir, new_code=new_code))
        if not jobs:
            print("Nothing to resume. To train a finished run further, give it more iterations=.")
            return 0
        queued, scripts = queue(path, jobs)
        return 0 if queued else run_and_wait(path, jobs, scripts)
