"""The time that context parallelism and ZeRO-3 save and cost."""

import dataclasses

import pytest

from real_hpc.backend.traits import CPU
from real_hpc.core.lengths import Lengths
from real_hpc.parallel.layout import Layout
from real_hpc.planning.estimate.calls import analytic_profile, priced_rows
from real_hpc.planning.plans.plan import CallPlan
from tests.support.planning import H100, experiment_of

SFT = (*H100, "algorithm=sft", "batch_size=8")
WEIGHTS = 8.03e9
LAYERS, QUERIES, KEYS = 32, 4096, 1024


@pytest.fixture(scope="module")
def experiment():
    return experiment_of(*SFT)


def seconds(experiment, layout, tokens, link_gb_per_s=450, **changes):
    """One update in which each of the eight sequences is a micro-batch."""
    hardware = dataclasses.replace(experiment.config.cluster.hardware, link_gb_per_s=link_gb_per_s)
    lengths = Lengths(1, tokens - 1, 1, tokens - 1)
    workload = dataclasses.replace(experiment.workload, lengths=lengths, **changes)
    profile = analytic_profile(workload, hardware, 0)
    return priced_rows(workload, profile, "actor_train", CallPlan(layout, 8))[0].seconds, profile


def seconds_per_byte(profile, ranks):
    """The time of an all-gather, for each byte of its whole tensor."""
    return profile.device[f"all_gather/{ranks}"](1e12) / 1e12


def test_cp_divides_the_work_and_pays_for_the_bytes_of_its_all_to_alls():
    experiment = experiment_of(*SFT, "lora.rank=1")  # so that the gradients' traffic is negligible
    tokens = 65536
    replicated, _ = seconds(experiment, Layout(dp=2), tokens)
    fast, fast_links = seconds(experiment, Layout(cp=2), tokens)
    assert replicated < fast < 1.05 * replicated
    slow, slow_links = seconds(experiment, Layout(cp=2), tokens, link_gb_per_s=1)
    slow_replicated, _ = seconds(experiment, Layout(dp=2), tokens, link_gb_per_s=1)
    exchanged = 8 * LAYERS * 2 * tokens / 2 * (2 * QUERIES + 2 * KEYS) * 2  # two passes, and two bytes
    added = exchanged * (seconds_per_byte(slow_links, 2) - seconds_per_byte(fast_links, 2))
    assert (slow - slow_replicated) - (fast - replicated) == pytest.approx(added, rel=0.02)


def test_zero3_hides_behind_a_large_micro_batch_on_a_gpu_and_never_on_a_cpu(experiment):
    plain, sharded = Layout(dp=8), Layout(dp=8, zero3=True)
    assert seconds(experiment, sharded, 8192)[0] < 1.02 * seconds(experiment, plain, 8192)[0]
    # Two gathers in 16 bits, and the gradients in 32.
    bound, profile = seconds(experiment, sharded, 8192, link_gb_per_s=1)
    assert bound == pytest.approx(WEIGHTS * (2 + 2 + 4) * seconds_per_byte(profile, 8), rel=0.05)
    on_cpu, _ = seconds(experiment, sharded, 8192, link_gb_per_s=1, device=CPU)
    assert on_cpu - bound == pytest.approx(seconds(experiment, sharded, 8192)[0], rel=0.25)


def test_replicas_in_lockstep_wait_for_the_longest_response(experiment):
    def slowdown(mean_response):
        workload = dataclasses.replace(experiment.workload, batch_size=64)
        workload = dataclasses.replace(workload, lengths=Lengths(1, mean_response, 1, 65535))
        profile = analytic_profile(workload, experiment.config.cluster.hardware, 0)
        plans = (CallPlan(Layout(dp=8, zero3=zero3), 8, micro_batch_tokens=65536) for zero3 in (True, False))
        together, apart = (priced_rows(workload, profile, "actor_train", plan)[0].seconds for plan in plans)
        return together / apart

    assert slowdown(65535) < 1.01 < 1.3 < slowdown(13000)
