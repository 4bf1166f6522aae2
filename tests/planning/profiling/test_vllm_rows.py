"""vLLM's profile times only as many rows as its cache holds at once."""

from unittest.mock import Mock, patch

import torch

from real_hpc.backend.traits import CUDA
from real_hpc.models.families import shape_from_config
from real_hpc.parallel.layout import ONE_RANK
from real_hpc.planning.plans.vllm_pages import vllm_pages
from real_hpc.planning.profiling import vllm

UNIT = {"context": {"dtype": "bfloat16"}, "python": None}


def test_the_timed_rows_have_room_for_their_delta_nets_states():
    shape = shape_from_config({"model_type": "qwen3_5_text"})  # the defaults are the 9B's
    with patch.object(vllm, "VllmEngine") as engine:
        timer = vllm._EngineTimer(shape, UNIT, Mock(), torch.device("cuda"), room=20e9)
    timer._update_seconds = lambda: (1.0, 1.0)
    timer._prefill_seconds = lambda tokens: 0.01
    timer._step_seconds = lambda rows, length=1: 0.01
    most_rows = max(timer.measure().decode)
    pages = vllm_pages(shape, ONE_RANK, CUDA.vllm_paging, 2, 2)
    cache_tokens = engine.call_args.args[4].cache_tokens
    assert 64 <= most_rows <= cache_tokens // (pages.state_tokens + pages.page_tokens)
    assert cache_tokens * shape.cache_width(ONE_RANK) * 2 <= 20e9
