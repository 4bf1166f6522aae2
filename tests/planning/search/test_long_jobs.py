"""Published long jobs fit, and a job that does not is told what would."""

import re

import pytest

from real_hpc.core.errors import UserError
from real_hpc.core.files import read_json
from real_hpc.core.run_folder import runs_in
from tests.support.planning import planned
from tests.support.runs import in_process

GRPO = "algorithm=grpo reward.function=gsm8k cluster=dgx_h100 plan.seconds=0.1"
VLLM = "generation.engine=vllm batch_size=64 algorithm.group_size=16"
JOBS = [
    "model@actor=qwen2_5_32b batch_size=512 algorithm.group_size=16 algorithm.minibatches=16 "
    "cluster.nodes=16 context_length=22528 max_prompt_length=2048 generation.max_new_tokens=20480",
    "model@actor=qwen3_8b batch_size=128 algorithm.group_size=16 context_length=33792 max_prompt_length=1024 "
    "generation.max_new_tokens=32768",
    "model@actor=qwen2_5_7b batch_size=128 cluster.nodes=2 context_length=131072",
    f"{VLLM} model@actor=qwen3_30b_a3b cluster.nodes=2 context_length=32768",
    f"{VLLM} model@actor=qwen3_235b_a22b cluster.nodes=16 context_length=8192",
    f"{VLLM} model@actor=qwen3_8b cluster.nodes=2 context_length=262144",
]


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS, ids=["DAPO 32B", "Qwen3 32k", "128k", "30B-A3B", "235B", "256k"])
def test_a_long_job_fits(job):
    estimate = planned(*GRPO.split(), *job.split()).estimate
    assert estimate.peak_memory_bytes <= estimate.memory_limit_bytes


@pytest.mark.slow
def test_every_remedy_that_is_named_fits_and_one_node_fewer_does_not():
    job = [
        *GRPO.split(),
        "model@actor=qwen2_5_14b",
        "cluster.devices_per_node=4",
        "context_length=65536",
        "lengths.mean_response=30000",
    ]
    with pytest.raises(UserError, match="GiB over") as refusal:
        in_process("plan", *job)
    remedies = str(refusal.value).partition("any one of: ")[2].split("; ")
    assert len(remedies) >= 2
    for remedy in remedies:
        assert planned(*job, *remedy.split()).plan
    nodes = int(re.search(r"cluster.nodes=(\d+)", str(refusal.value))[1])
    with pytest.raises(UserError):
        planned(*job, f"cluster.nodes={nodes - 1}")


@pytest.mark.slow
def test_a_sweep_gives_the_shortfall_and_the_remedy(capsys, tmp_path):
    in_process("plan", "-m", *GRPO.split(), "model@actor=llama3_70b", "cluster.nodes=1,3", "run_dir=sweep")
    said, small = capsys.readouterr().out, next(iter(runs_in(tmp_path / "sweep").values()))
    assert f"does not fit, by {read_json(small.failure)['shortfall_bytes'] / 2**30:.3g} GiB" in said
    assert "A plan fits with" in said and "cluster.nodes=3" in read_json(small.failure)["cause"]
