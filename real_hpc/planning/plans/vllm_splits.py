"""The tp values that a drafter or FP8's blocks rule out for vLLM. The launch and the search both ask."""

import itertools

from real_hpc.models.spec import ModelShape
from real_hpc.parallel.layout import Layout

FP8_BLOCK = 128
"""With `fp8_per_block`, this many rows and columns share a scale."""


def split_problem(
    shape: ModelShape, tp: int, drafter: ModelShape | None, quantization: str | None
) -> str | None:
    """Why vLLM cannot split a drafter or FP8 blocks over these ranks, or None if it can."""
    if drafter and (error := drafter.split_error(Layout(tp=tp))):
        return f"for the drafter, {error}"
    if quantization == "fp8_per_block":
        for parameter in itertools.chain(*shape.layer_parameters.values()):
            if len(parameter.shape) == 2 and not parameter.is_adapter:
                columns = parameter.shape[1] // (tp if parameter.dim == 1 else 1)
                if columns % FP8_BLOCK:
                    return (
                        f"fp8_per_block needs a multiple of {FP8_BLOCK} columns, and at tp={tp} "
                        f"a layer's {parameter.name} has {columns}"
                    )
    return None
