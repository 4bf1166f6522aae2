"""One file per algorithm, with its graph and its maths. Algorithms know nothing about ranks."""

from real_hpc.config import Config
from real_hpc.errors import UserError
from real_hpc.graph import Algorithm, DataflowGraph
from real_hpc.user_code import describe_exception, load_module, load_name, split_reference

BUILT_IN = ("ppo", "grpo", "remax", "rloo", "dpo", "sft", "reward_model", "generate")


def build_graph(config: Config) -> DataflowGraph:
    settings = config.algorithm
    if settings.file is None and settings.name not in BUILT_IN:
        raise UserError(f"algorithm={settings.name} needs algorithm.file=your_file.py")
    source, name = split_reference(settings.file or f"{__name__}.{settings.name}")
    candidates = [load_name(source, name)] if name else vars(load_module(source)).values()
    found = [value for value in candidates if isinstance(value, Algorithm)]
    if len(found) != 1:
        raise UserError(
            f"{source} has {len(found)} functions marked @auto; mark one, or name it as in file.py:name"
        )
    try:
        calls = list(found[0].calls(config))
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"the algorithm in {source} raised {describe_exception(error)}") from error
    return DataflowGraph(calls)
