"""One file per algorithm, with its graph and its maths. Algorithms know nothing about ranks."""

from real_hpc.core.config import AlgorithmConfig, Config
from real_hpc.core.errors import UserError
from real_hpc.core.graph import Algorithm, DataflowGraph
from real_hpc.user_code.loading import describe_exception, load_module, load_name, split_reference

BUILT_IN = ("ppo", "grpo", "remax", "rloo", "dpo", "sft", "reward_model", "generate", "distill")
PRESETS = dict.fromkeys(("gspo", "cispo", "dr_grpo", "dapo"), "grpo")
"""Names whose YAML file only sets the switches of another algorithm."""


def find_algorithm(settings: AlgorithmConfig) -> Algorithm:
    module = PRESETS.get(settings.name, settings.name)
    if settings.file is None and module not in BUILT_IN:
        raise UserError(f"algorithm={settings.name} needs algorithm.file=your_file.py")
    source, name = split_reference(settings.file or f"{__name__}.{module}")
    candidates = [load_name(source, name)] if name else vars(load_module(source)).values()
    found = [value for value in candidates if isinstance(value, Algorithm)]
    if len(found) != 1:
        raise UserError(
            f"{source} has {len(found)} functions marked @auto; mark one, or name it as in file.py:name"
        )
    return found[0]


def build_graph(config: Config, *, actor_has_experts: bool = False) -> DataflowGraph:
    algorithm = find_algorithm(config.algorithm)
    try:
        calls = list(algorithm.calls(config))
    except UserError:
        raise
    except Exception as error:
        source = config.algorithm.file or config.algorithm.name
        raise UserError(f"the algorithm in {source} raised {describe_exception(error)}") from error
    reference = config.reference
    has_adapters = bool(config.lora.rank or config.lora.path)
    is_base = reference == config.actor or not (reference.path or reference.config)
    is_base &= not config.reference_has_adapter
    return DataflowGraph(
        calls,
        reference_is_base=has_adapters and is_base,
        has_episodes=config.has_episodes,
        replays_routing=actor_has_experts and config.algorithm.replay_routing,
    )
