"""A delta net costs the same for every token, and keeps a state where attention keeps a cache."""

import dataclasses

import pytest
import torch
import transformers

from real_hpc.models.blocks.layer import LayerSpec
from real_hpc.parallel.layout import ONE_RANK, Layout
from real_hpc.planning.estimate.calls import analytic_profile, priced_rows
from real_hpc.planning.plans.plan import CallPlan, cache_tokens
from real_hpc.planning.profiling.cache import all_units, shape_to_time
from tests.support.planning import experiment_of, profile_of

JOB = (
    *("cluster=dgx_h100", "algorithm=grpo", "reward.function=gsm8k", "generation.engine=vllm"),
    *("batch_size=8", "algorithm.minibatches=1", "max_prompt_length=1024"),
)


def experiment_with(response, preset="qwen3_5_9b"):
    lengths = f"generation.max_new_tokens={response}", f"context_length={1024 + response}"
    return experiment_of(*JOB, f"model@actor={preset}", *lengths)


@pytest.mark.parametrize("preset, billions", [("qwen3_5_9b", 8.95), ("qwen3_5_35b_a3b", 34.66)])
def test_a_preset_has_its_size_and_is_profiled_with_its_own_blocks(preset, billions):
    experiment = experiment_with(1024, preset)
    shape = experiment.models["actor"]
    text = experiment.inputs.models["actor"].config["text_config"]
    config = transformers.AutoConfig.for_model(**{"model_type": f"{shape.family}_text"} | text)
    with torch.device("meta"):
        assert shape.parameters == transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert round(shape.parameters / 1e9, 2) == billions
    for layer in shape.distinct_layers:
        assert LayerSpec.from_profile_key(layer.profile_key(ONE_RANK)).parameters() == layer.parameters()
    whole = next(shape_to_time(unit) for unit in all_units(experiment) if unit["kind"] == "vllm")
    assert [type(layer.mixer) for layer in whole.layers] == [type(layer.mixer) for layer in shape.layers]


def test_only_the_layers_that_attend_cost_more_per_token_in_longer_responses():
    def curvature(layer_number):
        """The second difference of the training time over three lengths, relative to the first."""
        seconds = []
        for response in (16384, 32768, 49152):
            experiment = experiment_with(response)
            workload = experiment.workload
            shape = workload.models["actor"]
            alike = dataclasses.replace(shape, layers=(shape.layers[layer_number],) * 4)
            workload = dataclasses.replace(workload, models=workload.models | {"actor": alike})
            profile = analytic_profile(workload, experiment.config.cluster.hardware, 80 * 2**30)
            rows = priced_rows(workload, profile, "actor_train", CallPlan(Layout(), 8))
            seconds.append(rows[0].seconds)
        return (seconds[2] - seconds[1]) / (seconds[1] - seconds[0]) - 1

    assert curvature(0) == pytest.approx(0, abs=0.01)
    assert curvature(3) > 0.1


def test_states_take_their_room_in_the_cache_and_their_time_in_a_step():
    experiment = experiment_with(256)
    workload = experiment.workload
    shape = workload.models["actor"]
    responses = 8 * workload.graph.calls["actor_generate"].responses
    # Three layers in four have 32 states of 128 by 128, and three inputs to a convolution of 8,192 channels.
    state_bytes = 24 * (32 * 128 * 128 * 4 + 3 * 8192 * 2)
    token_bytes = 8 * 2 * 4 * 256 * 2
    assert shape.state_bytes(ONE_RANK, 2) == state_bytes
    assert workload.cache_token_bytes("actor_generate", ONE_RANK) == token_bytes
    roomy = cache_tokens(workload, "actor_generate", CallPlan(Layout()))
    assert roomy * token_bytes > responses * (state_bytes + 256 * token_bytes)

    def seconds(tokens):
        plan = CallPlan(Layout(), cache_tokens=tokens)
        return priced_rows(workload, profile_of(experiment), "actor_generate", plan)[0].seconds

    # This cache would hold all the keys and values, but only a few responses' states.
    assert seconds(8 * 1024 + responses * 256) > 3 * seconds(roomy)
    reading = profile_of(experiment).models["actor", 1]["vllm_attention_decode"](responses)
    bandwidth = experiment.config.cluster.hardware.memory_gb_per_s * 1e9
    assert 24 * reading == pytest.approx(2 * responses * state_bytes / bandwidth, rel=0.1)
