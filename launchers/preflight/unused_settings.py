"""Names the settings that this algorithm or this data cannot use."""

from real_hpc.config import AlgorithmConfig, Config
from real_hpc.errors import UserError, warn
from real_hpc.experiment import Experiment
from real_hpc.launchers.preflight.rollout import check_rollout

_POLICY_SWITCHES = ("ratio", "clip_mode", "dual_clip", "entropy_coef", "recompute_logprobs", "importance_cap")
_UNUSED_SWITCHES = {
    **dict.fromkeys(("sft", "dpo", "reward_model"), (*_POLICY_SWITCHES, "overlong_tokens", "kl_coef")),
    "generate": _POLICY_SWITCHES,
    "distill": ("overlong_tokens", "kl_coef"),
}


def check_settings_are_used(experiment: Experiment) -> None:
    _check_evaluation(experiment)
    check_rollout(experiment)
    if experiment.config.generation.stop and not experiment.graph.generates:
        warn("generation.stop is not used, because the algorithm generates nothing")
    _warn_of_unused_switches(experiment.config)


def _check_evaluation(experiment: Experiment) -> None:
    config, graph = experiment.config, experiment.graph
    settings, has_rows = config.evaluation, "eval" in experiment.inputs.data
    if config.export.keep_best and not has_rows:
        raise UserError("export.keep_best needs held-out rows in data.eval_path")
    if (config.export.every or config.export.keep_best) and not graph.trainers:
        warn(f"export.* is not used, because algorithm={config.algorithm.name} trains nothing")
    samples = settings.temperature is not None or settings.responses
    changes_temperature = settings.temperature not in (None, 0, config.generation.temperature)
    if (samples or settings.at_start) and not has_rows:
        warn("evaluation.* is not used, because there is no data.eval_path")
    elif samples and not graph.sampling_call:
        warn("evaluation.temperature and evaluation.responses are not used, because no response is sampled")
    elif changes_temperature and graph.trainers and "reward" not in graph.producers:
        raise UserError(
            "without a reward, validation measures the loss, which needs training's temperature; "
            "leave evaluation.temperature out"
        )


def _warn_of_unused_switches(config: Config) -> None:
    settings, defaults = config.algorithm, AlgorithmConfig()
    for switch in () if settings.file else _UNUSED_SWITCHES.get(settings.name, ()):
        if getattr(settings, switch) != getattr(defaults, switch):
            warn(f"algorithm={settings.name} does not train with algorithm.{switch}")
