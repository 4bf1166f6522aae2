"""The tp values that a family, a drafter or FP8's blocks rule out for vLLM, at launch and in the search."""

import itertools

from real_hpc.models.families import family_named
from real_hpc.models.spec import ModelShape
from real_hpc.parallel.layout import Layout

FP8_BLOCK = 128
"""With `fp8_per_block`, this many rows and columns share a scale."""


def _kv_heads_problem(shape: ModelShape, tp: int) -> str | None:
    in_vllm = family_named(shape.family).vllm
    if in_vllm and not in_vllm.shares_kv_heads and tp > (heads := shape.attentions[0].kv_heads):
        return f"for model_type={shape.family}, vLLM takes no tp over the {heads} KV heads, and tp is {tp}"
    return None


def split_problem(
    shape: ModelShape, tp: int, drafter: ModelShape | None, quantization: str | None
) -> str | None:
    """Why vLLM cannot split the model, a drafter or FP8 blocks over these ranks, or None if it can."""
    if problem := _kv_heads_problem(shape, tp):
        return problem
    if drafter and (error := drafter.split_error(Layout(tp=tp)) or _kv_heads_problem(drafter, tp)):
        return f"for the drafter, {error}"
    if quantization == "fp8_per_block":
        for parameter in itertools.chain(*shape.layer_parameters.values()):
            if (len(parameter.shape) == 2 or parameter.axis == "ep") and not parameter.is_adapter:
                columns = parameter.shape[-1] // (tp if parameter.dim == 1 else 1)
                if columns % FP8_BLOCK:
                    return (
                        f"fp8_per_block needs a multiple of {FP8_BLOCK} columns, and at tp={tp} "
                        f"a layer's {parameter.name} has {columns}"
                    )
    return None
