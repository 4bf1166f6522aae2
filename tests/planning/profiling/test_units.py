"""The keys under which profiles are cached, and the models that are timed for them."""

from types import SimpleNamespace

import pytest
import torch

from real_hpc.backend.collectives import world_group
from real_hpc.models.blocks.attention import Rotary
from real_hpc.parallel.layout import Layout
from real_hpc.planning.estimate.calls import priced_rows
from real_hpc.planning.estimate.profile import Curve
from real_hpc.planning.plans.plan import CallPlan
from real_hpc.planning.profiling.cache import (
    all_units,
    load_profile,
    needed_curves,
    shape_to_time,
    store_unit,
)
from real_hpc.planning.profiling.compute import ComputeProfiler
from tests.support.models import save_model
from tests.support.planning import experiment_of
from tests.support.ranks import on_ranks

ONE_GPU = ("cluster=dgx_h100", "cluster.devices_per_node=1", "algorithm=grpo", "reward.function=gsm8k")


def test_released_keys_do_not_change():
    """Users' caches are found by a hash of these."""
    experiment = experiment_of(
        *ONE_GPU, "model@actor=qwen3_8b", "lora.rank=4", "lora.targets=[q_proj]", "generation.engine=vllm"
    )
    sizes = {"hidden": 4096, "ffn": 12288, "heads": 32, "kv_heads": 8, "head_dim": 128, "vocab": 151936}
    switches = {"qk_norm": True, "qkv_bias": False, "out_bias": False, "mlp_bias": False, "tied": False}
    lora = {"lora": {"rank": 4, "targets": (("q",),)}}
    own = sizes | switches | {"rotary": True, "layer_norm": False, "activation": "silu", "gated": True}
    own |= {
        "family": "",
        "layers": 1,
        "max_positions": 0,
        "norm_eps": 1e-5,
        "windows": (),
        "score_skips_token": None,
    }
    expected = {
        "layers": own | {"vocab": 1, "head": "value"} | lora,
        "attention": own | {"vocab": 1, "head": "value"},
        "ends": own | {"ffn": 1, "heads": 1, "kv_heads": 1, "head": "lm"},
        "vllm": sizes | switches | lora | {"family": "qwen3", "layers": 36, "max_positions": 1},
    }
    keys = [(unit["kind"], unit["shape"]) for unit in all_units(experiment) if "shape" in unit]
    for kind_and_key in expected.items():
        assert kind_and_key in keys


def _measure_once(device, units):
    def curve(setup, smallest, *_, **options):
        setup(smallest)()
        return Curve([1, 2], [1, 2])

    profiler = ComputeProfiler(SimpleNamespace(curve=curve), world_group(), device, torch.float32)
    return [list(profiler.measure(unit)) for unit in units]


@pytest.mark.parametrize("name, changes", [("olmo3", {}), ("gemma3", {}), ("qwen3_5_text", {"head_dim": 32})])
def test_layers_with_other_norms_and_mixers_are_measured(name, changes, tmp_path):
    folder = save_model(tmp_path / "model", name, **changes)
    experiment = experiment_of(*ONE_GPU, f"actor.path={folder}", "context_length=64")
    timed = [unit for unit in all_units(experiment) if "shape" in unit and unit["kind"] != "vllm"]
    assert on_ranks(1, "cpu", _measure_once, timed) == [[needed_curves(unit) for unit in timed]]


def test_experts_are_measured_once_for_all_layouts_and_priced_by_their_own_curves(tmp_path):
    folder = save_model(tmp_path / "model", "glm4_moe")  # two of its three layers have experts
    settings = f"actor.path={folder}", "context_length=64", f"profile.cache_dir={tmp_path}"
    experiment = experiment_of(*ONE_GPU, *settings, "cluster.devices_per_node=2", "plan.expert_skew=0")
    units = all_units(experiment)
    timed = [unit for unit in units if "shape" in unit]
    assert on_ranks(1, "cpu", _measure_once, timed) == [[needed_curves(unit) for unit in timed]]
    assert [unit["kind"] for unit in units].count("experts") == 1

    for unit in units:
        curves = dict.fromkeys(needed_curves(unit), Curve([0, 1], [0, 1e-12]))
        if unit["kind"] == "experts":
            curves["experts_forward"] = Curve([1, 1e9], [100, 100])
        store_unit(tmp_path, unit, curves, "a GPU", 2**30)
    for ep in (1, 2):
        plan = CallPlan(Layout(dp=2, ep=ep))
        [row] = priced_rows(experiment.workload, load_profile(experiment), "reference_infer", plan)
        assert round(row.seconds) == 2 * 100 / ep


def test_each_kind_of_layer_is_measured_and_priced_by_its_own_curves(tmp_path):
    folder = save_model(tmp_path / "model", "smollm3")  # two of its five layers have no rotary positions
    experiment = experiment_of(
        *ONE_GPU, f"actor.path={folder}", "context_length=64", f"profile.cache_dir={tmp_path}"
    )
    units = all_units(experiment)
    timed = [unit for unit in units if "shape" in unit]
    [measured] = on_ranks(1, "cpu", _measure_once, timed)
    assert measured == [needed_curves(unit) for unit in timed]

    def seconds_with(slow_layers):
        for unit in units:
            curves = dict.fromkeys(needed_curves(unit), Curve([0, 1], [0, 1e-12]))
            if unit["kind"] == "layers" and shape_to_time(unit).layers[0].mixer.rotary in slow_layers:
                curves["layer_forward"] = Curve([1, 1e9], [1, 1])
            store_unit(tmp_path, unit, curves, "a GPU", 2**30)
        plan = CallPlan(Layout())
        return round(
            priced_rows(experiment.workload, load_profile(experiment), "actor_train", plan)[0].seconds
        )

    updates = experiment.graph.calls["actor_train"].minibatches
    assert seconds_with([None]) == 2 * updates
    assert seconds_with([Rotary()]) == 3 * updates
