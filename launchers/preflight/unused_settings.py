"""Names every setting that the user chose, and that this run does not read."""

from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from real_hpc.algorithms import find_algorithm
from real_hpc.algorithms.own_functions import load_function
from real_hpc.core.bounds import settings_of
from real_hpc.core.config import Config
from real_hpc.core.errors import UserError, warn
from real_hpc.core.graph import HEADS
from real_hpc.data.columns import column_key
from real_hpc.data.readers.sources import TEXT_SUFFIXES, is_file_name, sources_of
from real_hpc.experiment import Experiment
from real_hpc.launchers.preflight.algorithm_code import find_mentions
from real_hpc.launchers.preflight.data_choice import check_rows_can_be_chosen
from real_hpc.launchers.preflight.fetch import named_model
from real_hpc.launchers.preflight.learning import check_can_learn
from real_hpc.launchers.preflight.own_functions import try_own_functions
from real_hpc.launchers.preflight.rollout import check_rollout
from real_hpc.launchers.preflight.settings import default_lr

Unread = Iterator[tuple[str, str]]
"""Pairs of space-separated keys and the reason why they are unread. A key that ends in a dot is a section."""

_READ_BY_THE_RUNTIME = ("name", "file", "options", "overlong_tokens", "overlong_penalty", "replay_routing")
_HINTS = {"algorithm.beta": " (TRL's beta is our kl_coef)"}
_SYMMETRIC_KEYS = (
    "plan.tp plan.pp plan.micro_batches plan.recompute plan.cache_tokens plan.micro_batch_tokens "
    "plan.keep_groups plan.cp plan.ep plan.zero3"
)
_SLURM_KEYS = (
    "cluster.partition cluster.cpu_partition cluster.account cluster.qos cluster.constraint "
    "cluster.gpu_request cluster.gpu_type cluster.time_minutes cluster.signal_seconds cluster.allocation "
    "cluster.template_dir cluster.python cluster.site cluster.directives cluster.wrapper "
    "cluster.profile. cluster.search. cluster.execute."
)


def check_settings_are_used(experiment: Experiment, given_keys: Collection[str] = ()) -> None:
    _check_evaluation(experiment)
    check_rollout(experiment)
    check_rows_can_be_chosen(experiment)
    try_own_functions(experiment)
    check_can_learn(experiment)
    finders = [_by_algorithm, _by_models, _by_rewards, _by_sampling, _by_data, _by_machines]
    _warn_of_unread(experiment, given_keys, finders)


def warn_of_unplanned_settings(experiment: Experiment, given_keys: Collection[str]) -> None:
    """Makes fewer checks, because `real-hpc plan` may have neither rows nor a reward."""
    _warn_of_unread(experiment, given_keys, [_by_algorithm, _by_machines])


def _warn_of_unread(
    experiment: Experiment, given_keys: Collection[str], finders: Sequence[Callable[[Experiment], Unread]]
) -> None:
    chosen = _chosen_keys(experiment.config, given_keys)
    for key in _unmentioned_keys(experiment):
        if key in chosen or key.startswith("algorithm.options."):
            algorithm = experiment.config.algorithm
            hint = _HINTS.get(key, "") if experiment.graph.generates and not algorithm.file else ""
            warn(f"algorithm={algorithm.name} does not train with {key}: its code never reads it{hint}")
            chosen = [each for each in chosen if each != key]
    for find in finders:
        for keys, reason in find(experiment):
            sections = tuple(key for key in keys.split() if key.endswith("."))
            if unread := [key for key in chosen if key in keys.split() or key.startswith(sections)]:
                warn(f"{', '.join(unread)} {'are' if unread[1:] else 'is'} not used, because {reason}")
                chosen = [key for key in chosen if key not in unread]


def _check_evaluation(experiment: Experiment) -> None:
    config = experiment.config
    graph = experiment.graph
    has_rows = "eval" in experiment.inputs.data
    if config.export.keep_best and not has_rows:
        raise UserError("export.keep_best needs held-out rows in data.eval_path")
    changes_temperature = config.evaluation.temperature not in (None, 0, config.generation.temperature)
    measures_loss = graph.sampling_call and graph.trainers and "reward" not in graph.producers
    if has_rows and changes_temperature and measures_loss:
        raise UserError(
            "without a reward, validation measures the loss, which needs training's temperature; "
            "leave evaluation.temperature out"
        )


def _chosen_keys(config: Config, given_keys: Collection[str]) -> list[str]:
    """The keys whose values differ from the defaults, or to which the user gave a value."""
    plain = Config()
    plain.optimizer.lr = default_lr(config)
    plain.generation.ignore_eos = config.data.synthetic
    # The launch fills these keys in, so their values do not show a choice by the user.
    plain.generation.engine = config.generation.engine
    plain.generation.python = config.generation.python
    plain.lora.reference = "start" if config.lora.path else None
    defaults = {key: value for key, value, _ in settings_of(plain)}
    return [
        key
        for key, value, _ in settings_of(config)
        if value != defaults.get(key) or (key in given_keys and value not in (None, {}, []))
    ]


def _unmentioned_keys(experiment: Experiment) -> list[str]:
    settings = experiment.config.algorithm
    references = {"algorithm.advantage": settings.advantage, "algorithm.loss": settings.loss}
    own_functions = [load_function(key, reference) for key, reference in references.items() if reference]
    mentions = find_mentions(find_algorithm(settings), experiment.graph, own_functions)
    read = {*mentions.read_attributes, *_READ_BY_THE_RUNTIME}
    if "recomputes_logprobs" in read:
        read |= {"recompute_logprobs", "importance_cap"}
    unread = [name for name, _, _ in settings_of(settings) if name not in read]
    known_options = mentions.words if "options" in mentions.read_attributes or own_functions else set()
    unread += [f"options.{name}" for name in settings.options if name not in known_options]
    return [f"algorithm.{name}" for name in unread]


def _by_algorithm(experiment: Experiment) -> Unread:
    config = experiment.config
    settings = config.algorithm
    graph = experiment.graph
    if not graph.trainers:
        keys = (
            "optimizer. export. algorithm.minibatches algorithm.recompute_logprobs algorithm.importance_cap "
            "runtime.skipped_iterations runtime.flat_iterations runtime.logprob_gap_limit"
        )
        if not config.lora.path:
            keys += " lora."
        yield keys, f"algorithm={settings.name} trains nothing"
    if "critic" not in graph.trainers:
        yield "optimizer.critic_lr", "no critic is trained"
    if config.optimizer.decay == "constant":
        yield "optimizer.final_lr_ratio", "optimizer.decay is constant"
    if "reward" not in graph.models or "reward" in graph.trainers:
        yield "algorithm.overlong_tokens algorithm.overlong_penalty", "no response is scored"
    if settings.overlong_tokens == 0:
        yield "algorithm.overlong_penalty", "algorithm.overlong_tokens is 0"
    if settings.file:
        return
    if not graph.sampling_call:
        yield "algorithm.mask_truncated", "no response is sampled"
    if settings.advantage:
        yield "algorithm.divide_by_deviation", "algorithm.advantage gives the advantages"
    if settings.loss:
        keys = "algorithm.clip algorithm.clip_high algorithm.clip_mode algorithm.dual_clip algorithm.ratio"
        yield keys, "algorithm.loss replaces the clipped objective"
        yield "algorithm.skip_zero_advantages plan.equal_share", "algorithm.loss gets every response"
    if settings.name == "distill" and not settings.advantage:
        yield "algorithm.overlong_tokens algorithm.overlong_penalty", "distillation learns from no reward"
    if settings.kl_target is None:
        yield "algorithm.kl_horizon", "there is no algorithm.kl_target"
    if settings.kl_coef == 0:
        yield "algorithm.kl_target algorithm.kl_horizon", "it adapts algorithm.kl_coef by a factor, from 0"
    if settings.kl_coef or settings.entropy_coef:
        keys = "algorithm.skip_zero_advantages plan.equal_share"
        yield keys, "a KL or entropy term gives every response a gradient"
    if settings.clip_mode == "weight" and settings.clip_high is not None:
        yield "algorithm.clip", "algorithm.clip_mode=weight caps the ratio by algorithm.clip_high alone"


def _by_models(experiment: Experiment) -> Unread:
    config = experiment.config
    graph = experiment.graph
    named = (named_model(config, graph, name, for_planning=False) for name in graph.models)
    used = {*graph.models, *(each[0] for each in named if each), *(["reference"] if graph.base_calls else [])}
    if not config.lora.path:
        yield "lora.reference", "there is no lora.path"
    if "reference" not in used:
        yield "lora.reference", "no reference model runs"
    if config.reference.is_named:
        yield "lora.reference", "reference.path gives the reference"
    for role in HEADS:
        if role not in used:
            reason = f"algorithm={config.algorithm.name} runs no {role} model"
            if role == "reference" and graph.generates and not config.algorithm.kl_coef:
                reason += " while algorithm.kl_coef is 0"
            yield f"{role}.path {role}.config", reason


def _by_rewards(experiment: Experiment) -> Unread:
    config = experiment.config
    reward = None if "reward" in experiment.graph.trainers else experiment.inputs.models.get("reward")
    if not (reward and config.reward.function):
        keys = "reward.timeout_seconds reward.workers reward.trial reward.concurrency reward.reward_kwargs "
        keys += "reward.retries reward.score_early plan.reward_seconds"
        if not config.episodes_give_rewards:
            keys += " reward.error_score"
        yield keys, "no reward function runs"
    if not (reward and reward.config):
        yield "reward.model_weight", "no reward model scores responses"
    if not reward or reward.label is None:
        yield "reward.label", "the reward is no classifier with several labels"


def _by_sampling(experiment: Experiment) -> Unread:
    config = experiment.config
    graph = experiment.graph
    if "eval" not in experiment.inputs.data:
        unread = [key for key, _, _ in settings_of(config.evaluation, "evaluation.")]
        if config.data.retire_above is not None:
            unread.remove("evaluation.pass_score")
        yield " ".join([*unread, "data.eval_split"]), "there is no data.eval_path"
    if not graph.sampling_call:
        keys = "evaluation.temperature evaluation.responses evaluation.pass_score evaluation.samples"
        yield keys, "no response is sampled"
    if not graph.generates:
        keys = "generation. logging.samples runtime.logprob_gap_limit "
        keys += "plan.cache_tokens plan.keep_groups plan.tool_turns plan.tool_tokens plan.tool_seconds"
        yield keys, "the algorithm generates nothing"
    if config.generation.engine == "builtin":
        yield "generation.python", "the built-in engine generates"
    if not config.generation.drafter:
        yield "generation.draft_tokens plan.accepted_tokens", "there is no generation.drafter"
    if config.generation.temperature == 0 and not config.evaluation.temperature:
        yield "generation.top_k generation.top_p", "generation.temperature=0 takes the likeliest token"
    if not (experiment.actor_has_experts and graph.generates and "actor" in graph.trainers):
        yield "algorithm.replay_routing", "no actor with experts is trained on its own responses"
    if not config.tools.are_on:
        keys = "tools.timeout_seconds tools.max_output tools.workers tools.trial"
        yield keys, "there is no tools.functions or tools.environment"
    if not config.agent.function:
        yield "agent.max_tokens agent.timeout_seconds agent.workers", "there is no agent.function"
    if not (config.agent.function and config.rollout.round_tokens):
        yield "agent.settle_seconds", "it needs agent.function and rollout.round_tokens"
    if not config.rollout.drop_equal_rewards:
        yield "rollout.max_rounds plan.dropped_share", "rollout.drop_equal_rewards is off"
    if not (config.rollout.uses_queue or config.generation.uses_fp8):
        yield "rollout.correct_stale_tokens", "the run has no rollout queue and no FP8"


def _by_data(experiment: Experiment) -> Unread:
    settings = experiment.config.data
    kind = experiment.graph.row_kind
    sources = [*sources_of(settings.path), *sources_of(settings.eval_path)]
    suffixes = {Path(source.lower().removesuffix(".gz")).suffix for source in sources}
    if settings.synthetic:
        keys = "data.prompt_key data.completion_key data.chosen_key data.rejected_key data.label_key "
        yield keys + "data.chat data.overlong", "data=synthetic makes its own rows"
    if kind != "completion":
        yield "data.completion_key", "the algorithm trains on no completions"
    if kind == "prompt" and not experiment.config.reward.function:
        yield "data.label_key", "the algorithm trains on no pairs, and no reward function runs"
    pair = {column_key(settings.chosen_key), column_key(settings.rejected_key)}
    columns = {column_key(name) for summary in experiment.inputs.data.values() for name in summary.columns}
    if kind != "pair" and not pair & columns:
        yield "data.chosen_key data.rejected_key", "the algorithm trains on no pairs"
    if all(map(is_file_name, sources_of(settings.path))):
        yield "data.split", "data.path names no Hugging Face data set"
    if all(map(is_file_name, sources_of(settings.eval_path))):
        yield "data.eval_split", "data.eval_path names no Hugging Face data set"
    if all(map(is_file_name, sources)):
        yield "data.subset", "no rows come from a Hugging Face data set"
    if not suffixes & {".csv", ".tsv"}:
        yield "data.delimiter data.quoted", "no rows come from a CSV or TSV file"
    if not suffixes.intersection(TEXT_SUFFIXES):
        yield "data.encoding", "no rows come from a text file of yours"


def _by_machines(experiment: Experiment) -> Unread:
    config = experiment.config
    plan = config.plan
    if plan.file:
        yield f"plan.name {_SYMMETRIC_KEYS}", "plan.file gives the plan"
    if plan.name != "symmetric":
        yield _SYMMETRIC_KEYS, "only plan=symmetric takes such settings"
    workload = experiment.workload
    if not any(model.has_experts for model in workload.models.values()):
        yield "plan.ep plan.expert_skew", "no model has experts"
    if not any(map(workload.takes_budget, workload.graph.calls)):
        yield "plan.cp plan.zero3", "no sharded model infers or trains"
    if plan.tp * plan.pp == workload.world_size:
        yield "plan.zero3", "the plan has only one copy of the weights"
    if plan.file or not (plan.name == "search" or plan.adapt):
        yield "plan.seconds plan.early_stop plan.seed", "no plan is searched for"
    if config.cluster.launcher == "local":
        yield _SLURM_KEYS, "the run is on this machine; add cluster=slurm to submit it"
    if config.cluster.device == "cpu":
        yield "cluster.gpu_request cluster.gpu_type", "cluster.device is cpu"
    if not config.logging.wandb_project:
        yield "logging.wandb_mode", "there is no logging.wandb_project"
