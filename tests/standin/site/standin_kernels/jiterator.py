"""Kernels from `torch.cuda.jiterator`. NVRTC compiles them as usual, and a host build gives their values.

They are not operators, so this module makes one of them, which values.cpp then wraps like any other.
"""

import ctypes
import hashlib
import os
import subprocess
from collections.abc import Callable
from functools import cache, reduce
from pathlib import Path

import torch
from torch import Tensor

SOURCE = """
#include <math.h>
#include <stdint.h>
template <typename T> T rsqrt(T x) {{ return T(1) / sqrt(x); }}
{code}
extern "C" void run_all(int64_t count, {type}** data) {{
    for (int64_t i = 0; i < count; i++) {statement};
}}
"""
C_TYPES = {torch.float32: "float", torch.float64: "double", torch.int32: "int32_t", torch.int64: "int64_t"}

_launch = torch._C._cuda_jiterator_compile_and_launch_kernel
_LIBRARY = torch.library.Library("standin", "DEF")
_LIBRARY.define(
    "jiterate(str code, str name, bool by_reference, int outputs, Tensor[] tensors, Scalar[] scalars)"
    " -> Tensor[]"
)


@cache
def _compile(source: str) -> Callable:
    library = Path(
        os.environ["STANDIN_BUILD"], f"jiterator-{hashlib.sha256(source.encode()).hexdigest()[:16]}.so"
    )
    if not library.exists():
        partial = library.with_suffix(f".{os.getpid()}")  # other ranks compile the same code
        command = ["g++", "-O2", "-shared", "-fPIC", "-x", "c++", "-", "-o", partial]
        subprocess.run(command, input=source, text=True, check=True)
        partial.replace(library)
    return ctypes.CDLL(str(library)).run_all


def _on_host(code, name, by_reference, outputs, tensors, scalars) -> list[Tensor]:
    dtype = reduce(torch.promote_types, [tensor.dtype for tensor in tensors])
    if dtype.is_floating_point:
        dtype = torch.promote_types(dtype, torch.float32)  # as in the CUDA kernel, T is never a half type
    inputs = [tensor.to(dtype).contiguous() for tensor in torch.broadcast_tensors(*tensors)]
    inputs += [torch.full_like(inputs[0], scalar) for scalar in scalars]
    results = [torch.empty_like(inputs[0]) for _ in range(outputs)]
    pointers = [tensor.data_ptr() for tensor in inputs + results]

    elements = [f"data[{number}][i]" for number in range(len(pointers))]
    target = "" if by_reference else f"{elements.pop()} = "
    statement = f"{target}{name}<{C_TYPES[dtype]}>({', '.join(elements)})"
    run_all = _compile(SOURCE.format(code=code, type=C_TYPES[dtype], statement=statement))
    run_all(ctypes.c_int64(inputs[0].numel()), (ctypes.c_void_p * len(pointers))(*pointers))
    return results


def _on_device(code, name, by_reference, outputs, tensors, scalars) -> list[Tensor]:
    keywords = {str(number): scalar for number, scalar in enumerate(scalars)}  # only their order counts
    results = _launch(code, name, by_reference, outputs, tuple(tensors), keywords)
    return [results] if outputs == 1 else list(results)


def _through_operator(code, name, by_reference, outputs, tensors, keywords):
    if not any(tensor.is_cuda for tensor in tensors):
        return _launch(code, name, by_reference, outputs, tensors, keywords)  # raises torch's own error
    with torch.no_grad():  # jiterator records no gradients
        results = torch.ops.standin.jiterate(
            code, name, by_reference, outputs, tensors, list(keywords.values())
        )
    return results[0] if outputs == 1 else tuple(results)


_LIBRARY.impl("jiterate", _on_host, "CPU")
_LIBRARY.impl("jiterate", _on_device, "CUDA")
torch._C._cuda_jiterator_compile_and_launch_kernel = _through_operator
