"""`real-hpc doctor` and `benchmarks.gpu` try both engines, and fail if one is wrong."""

import re
import sys
from unittest.mock import patch

import pytest
import torch

from benchmarks import gpu_numerics, gpu_speed
from real_hpc.core.errors import UserError
from real_hpc.generation.sampling import Sampling
from real_hpc.generation.vllm.engine import Placement
from real_hpc.generation.vllm.support import PYTHON_VARIABLE
from real_hpc.launchers.cli import dispatch
from real_hpc.parallel.groups import GroupFactory
from real_hpc.parallel.layout import Layout
from real_hpc.planning.profiling import self_check
from real_hpc.planning.profiling.self_check import try_engines, try_speedups
from tests.support.ranks import on_ranks
from tests.support.runs import in_process

pytestmark = pytest.mark.vllm
GAP = re.compile(
    r"(built-in engine|vLLM)[ \d.]*: within (\S+) of the trainer's log-probabilities, [\d,]+ tokens/s"
)

KEEP_THE_PREFIX_CACHE = """
from vllm.v1.core.sched.scheduler import Scheduler
Scheduler.reset_prefix_cache = lambda *_, **__: True
"""
DISCARD_THE_DRAFTER = """
from vllm import LLM

def start(llm, *arguments, start=LLM.__init__, **options):
    start(llm, *arguments, **options | {"sleep_preserve_parameter_names": []})

LLM.__init__ = start
"""
DOUBLE_THE_SCALES = """
from vllm.model_executor.layers.quantization.online import fp8

quantise = fp8.ops.scaled_fp8_quant
fp8.ops.scaled_fp8_quant = lambda weight, scale: quantise(weight, scale * 2)
"""
# The cache's bytes add up, but its pages are not where vLLM's views put them.
MISPLACE_THE_PAGES = """
from vllm import LLM

def start(llm, *arguments, start=LLM.__init__, **options):
    start(llm, *arguments, **options)
    [runner] = llm.collective_rpc(lambda worker: worker.model_runner)
    runner.kv_caches = [
        each.as_strided(each.shape, each.new_empty(each.transpose(0, 1).shape).transpose(0, 1).stride())
        for each in runner.kv_caches
    ]

LLM.__init__ = start
"""
HIDE_A_LAYER = """
from vllm import LLM

def start(llm, *arguments, start=LLM.__init__, **options):
    start(llm, *arguments, **options)
    llm.collective_rpc(lambda worker: worker.model_runner.kv_caches.pop())

LLM.__init__ = start
"""
LACK_A_COMPILER = """
from vllm import LLM

def start(*_, **__):
    raise RuntimeError("Failed to find C compiler")

LLM.__init__ = start
"""


def short_trial():
    """The usual trial takes long with interpreted kernels. The test of `doctor` runs that one."""
    return patch.multiple(
        self_check, PROMPT_LENGTHS=(5, 70), RESPONSES=1, SAMPLING=Sampling(3), SHORT_TOKENS=4
    )


def test_doctor_shows_both_engines(python, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv(PYTHON_VARIABLE, python)
    settings = ["cluster.devices_per_node=2", "dtype=float32", "generation.cache_dtype=fp8"]
    in_process("doctor", *settings, f"profile.cache_dir={tmp_path}")
    said = capsys.readouterr().out
    gaps = dict(GAP.findall(said))
    assert list(gaps) == ["built-in engine", "vLLM"], said
    assert max(map(float, gaps.values())) < 1e-4
    assert "sleeps and wakes" in said
    assert "vLLM with cache_dtype=fp8: on average within" in said


def test_doctor_fails_if_the_vllm_that_was_asked_for_is_missing(tmp_path, capsys):
    settings = ["generation.engine=vllm", f"generation.python={sys.executable}"]
    assert dispatch(["doctor", *settings, f"profile.cache_dir={tmp_path}"]) == 1
    assert "vLLM is not installed" in capsys.readouterr().out


def _refusal(device, python):
    groups = GroupFactory(device).groups(Layout(0, 1, 1, 1))
    with short_trial(), pytest.raises(UserError) as raised:
        list(try_engines(groups, device, torch.bfloat16, Placement(python)))
    return str(raised.value)


@pytest.mark.parametrize(
    "planted, words",
    [
        (KEEP_THE_PREFIX_CACHE, "after a sleep and an update, vLLM"),
        (MISPLACE_THE_PAGES, "with a cache kept across a sleep, vLLM"),
        (HIDE_A_LAYER, "cannot copy this cache"),
        (LACK_A_COMPILER, "Failed to find C compiler"),
    ],
    ids=["stale cache", "wrong layout", "missing layer", "no start"],
)
def test_a_faulty_vllm_fails_the_trial(planted, words, forked_python):
    [message] = on_ranks(1, "cpu", _refusal, forked_python(planted), timeout=400)
    assert words in message


def _benchmark_lines(device, python):
    rank = GroupFactory(device).groups(Layout(0, 1, 1, 1)), device
    with (
        short_trial(),
        patch.dict("os.environ", {PYTHON_VARIABLE: python}),
        patch.object(gpu_numerics, "one_gpu", return_value=rank),
        patch.object(gpu_speed, "one_gpu", return_value=rank),
        patch.multiple(
            torch.cuda,
            synchronize=lambda: None,
            mem_get_info=lambda: (2**36, 2**36),
            get_device_name=lambda: "H200",
        ),
    ):
        return "\n".join([*gpu_numerics.engines(small=True), *gpu_speed.decode(small=True)])


def test_the_gpu_benchmark_s_checks_of_vllm_run_on_a_cpu(python):
    [said] = on_ranks(1, "cpu", _benchmark_lines, python, timeout=400)
    assert [name for name, _ in GAP.findall(said)] == ["built-in engine", "vLLM"]
    assert re.findall(r"^(.+): \S+ ms per step", said, re.MULTILINE) == [
        "The built-in engine",
        "vLLM",
        "vLLM in FP8",
        "Transformers' generate",
    ]


def _trial_of(device, python, dtype, settings):
    groups = GroupFactory(device).groups(Layout(0, 1, 1, 1))
    # The small model's usual trial would take a minute with interpreted kernels.
    with patch.multiple(self_check, RESPONSES=1, SAMPLING=Sampling(6)):
        try:
            return try_speedups(groups, device, dtype, Placement(python), **settings)
        except UserError as error:
            return f"refused: {error}"


@pytest.mark.parametrize(
    "planted, dtype, settings, words",
    [
        ("", torch.float32, {"drafter": "draft_model"}, "drafts 3.0 greedy tokens per step"),
        (DISCARD_THE_DRAFTER, torch.float32, {"drafter": "draft_model"}, "refused: .* lost its drafter's"),
        (
            "",
            torch.bfloat16,
            {"drafter": "eagle3", "quantization": "fp8_per_block", "cache_dtype": "fp8"},
            "^vLLM with drafter=eagle3 .* on average within",
        ),
        (DOUBLE_THE_SCALES, torch.bfloat16, {"quantization": "fp8"}, "refused: with its first weights"),
    ],
    ids=["drafts", "lost drafter", "fp8", "wrong scales"],
)
def test_the_trial_of_drafts_and_fp8_fails_only_on_a_fault(planted, dtype, settings, words, forked_python):
    [said] = on_ranks(1, "cpu", _trial_of, forked_python(planted), dtype, settings, timeout=400)
    assert re.search(words, said), said
