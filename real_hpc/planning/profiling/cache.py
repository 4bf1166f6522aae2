"""What an experiment needs measured, and the cache of measurements that experiments share.

A *unit* is one set of measurements. Its key is all that its times depend on: one rank's layer shape, the
dtype, the hardware and the software. The times do not depend on the model's depth, the batch or the context.
"""

import dataclasses
import hashlib
import json
import math
from importlib.metadata import version
from pathlib import Path
from typing import Any

from real_hpc.backend.fla_support import fla_version
from real_hpc.backend.traits import TRAITS
from real_hpc.core.config import ClusterConfig
from real_hpc.core.errors import UserError, warn
from real_hpc.core.files import write_json
from real_hpc.core.stored import read_record, to_json
from real_hpc.experiment import Experiment
from real_hpc.generation.vllm.support import VERSION
from real_hpc.models.blocks.block import ProfileKey
from real_hpc.models.blocks.experts import Experts, Router
from real_hpc.models.blocks.layer import LayerSpec
from real_hpc.models.blocks.norm import Norm
from real_hpc.models.spec import ModelShape
from real_hpc.parallel.layout import ONE_RANK, Layout
from real_hpc.planning.estimate.experts import dense_part, routed_part
from real_hpc.planning.estimate.profile import Curves, Profile
from real_hpc.planning.plans.workload import Workload, divisors

FORMAT = 1
ENGINE_VERSION = 4
"""Raise this when a change to our layers, training or built-in engine changes their speed."""

Unit = dict[str, Any]
"""Holds `kind`, the settings of that kind, and `context`, which all units of a cluster share.

A layer's unit also has the `suffix` that its curves get in this model's profile.
"""

_UNTIMED = {
    "family": "",
    "layers": 1,
    "max_positions": 0,
    "tied": False,
    "norm_eps": 1e-5,
    "windows": (),
    "score_skips_token": None,
}
"""No time depends on these settings, but the keys of cached profiles include them."""

_AS_IN_LLAMA = {"rotary": True, "layer_norm": False, "gated": True, "activation": "silu"}
"""The key of every vLLM unit leaves these settings out."""
_SWITCHES = dict.fromkeys(("qk_norm", "qkv_bias", "out_bias", "mlp_bias"), False)
"""The key of a vLLM unit leaves these settings out if a Llama stands in for the model."""
WIDTH_STEP = 8
"""Grouped matmuls need widths that are multiples of this."""

_CURVES = {
    "device": ("optimizer", "zero", "copy", "host_copy"),
    "network": ("send_between_nodes",),
    "layers": ("layer_forward", "layer_backward", "layer_decode"),
    "experts": ("experts_forward", "experts_backward", "experts_decode"),
    "attention": ("attention_forward", "attention_backward", "attention_decode"),
    "delta_rule": ("attention_forward", "attention_backward"),
    "ends": ("embed_forward", "embed_backward", "head_forward", "head_backward"),
    "classifier": ("classify",),
    "vllm": (
        "vllm_layer_decode",
        "vllm_head_decode",
        "vllm_attention_decode",
        "vllm_layer_prefill",
        "vllm_update",
        "vllm_sleep",
    ),
}


@dataclasses.dataclass
class _Measured:
    device_name: str
    device_memory_bytes: int
    curves: Curves


def _without(share: ProfileKey, *names: str) -> ProfileKey:
    return {name: value for name, value in share.items() if name not in names}


def _transformer_units(shape: ModelShape, layout: Layout) -> list[Unit]:
    units: list[Unit] = []
    for suffix, layer in _timed_layers(shape).items():
        share = _UNTIMED | dense_part(layer).profile_key(layout) | {"vocab": 1, "head": "value"}
        units.append({"kind": "layers", "shape": share, "suffix": suffix})
        core = {"kind": layer.mixer.core, "shape": _without(share, "lora"), "suffix": suffix}
        units.append(core | {"fla": fla_version()} if core["kind"] == "delta_rule" else core)
        if experts := routed_part(layer):
            units.append({"kind": "experts", "shape": _experts_key(experts, shape), "suffix": suffix})
    # The ends are timed without any layer, but their key has the last layer's switches.
    ends = _UNTIMED | _without(dense_part(shape.layers[-1]).profile_key(layout), "lora")
    ends |= {"ffn": 1, "heads": 1, "kv_heads": 1, "rotary": not shape.learned_positions}
    ends |= {"vocab": len(shape.embedding.span(layout)), "head": "lm" if shape.head == "lm" else "value"}
    return [*units, {"kind": "ends", "shape": ends}]


def _experts_key(experts: Experts, shape: ModelShape) -> ProfileKey:
    """The experts are timed whole and alone, so one unit serves every tp and ep."""
    return {"hidden": experts.hidden, "trained": not shape.lora} | experts.profile_key(ONE_RANK)


def _vllm_share(layer: LayerSpec, layout: Layout) -> ProfileKey:
    """A rank's share of the experts has fewer of them for each token, or if it must, narrower ones."""
    if isinstance(experts := layer.mlp, Experts):
        fewer = math.gcd(layout.tp, experts.top, experts.count)
        share = dataclasses.replace(
            experts,
            count=experts.count // fewer,
            top=experts.top // fewer,
            width=math.ceil(experts.width * fewer / layout.tp / WIDTH_STEP) * WIDTH_STEP,
            router=dataclasses.replace(experts.router, groups=1, top_groups=1),
        )
        layer = dataclasses.replace(layer, mlp=share)
    return layer.profile_key(layout)


def _timed_layers(shape: ModelShape) -> dict[str, LayerSpec]:
    """One layer for each suffix of the curves' names."""
    return {suffix: layer for layer, suffix in shape.curve_suffixes.items()}


def _as_qwen3(share: ProfileKey) -> ProfileKey:
    """vLLM takes no share of a Granite or a GLM, nor dense layers alone. A shared expert goes untimed."""
    share = _without(share, *_SWITCHES) | {"family": "qwen3", "qk_norm": True}
    if experts := share.get("experts"):
        plain = experts | {"router": dataclasses.asdict(Router()), "shared_width": 0}
        share |= {"family": "qwen3_moe", "experts": plain}
    return share


def _vllm_units(shape: ModelShape, layout: Layout, python: str | None) -> list[Unit]:
    """One unit for each kind of layer. A unit times a model that has only that kind.

    vLLM needs attention beside a delta net, so both kinds of layer get the same unit, which times the mix.
    """
    model = {"family": shape.family, "layers": shape.depth, "tied": shape.tied, "max_positions": 1}
    model |= {"vocab": len(shape.embedding.span(layout)), "lora": None}
    units = []
    for suffix, layer in _timed_layers(shape).items():
        share = _without(model | _vllm_share(layer, layout), *_AS_IN_LLAMA)
        if shape.is_recurrent:
            for other in shape.distinct_layers:
                share |= _without(_vllm_share(other, layout), *_AS_IN_LLAMA)
            share["attends"] = [each.mixer in shape.attentions for each in shape.layers]
        if shape.learned_positions:
            # A rank's share of GPT-2 is no GPT-2, so a Llama with as many weights stands in for it.
            share = _without(share, *_SWITCHES) | {"family": "llama", "ffn": share["ffn"] * 2 // 3}
        elif shape.has_experts and not shape.is_recurrent:
            share = _as_qwen3(share)
        units.append({"kind": "vllm", "version": VERSION, "python": python, "shape": share, "suffix": suffix})
    return units


def shape_to_time(unit: Unit) -> ModelShape:
    """The model that a unit's key describes, which is as large as one rank's share of the real one."""
    share = {"head": "lm", **_AS_IN_LLAMA, **_SWITCHES, **unit["shape"]}
    attending = _without(share, "delta_net")
    keys = [attending if attends else share for attends in share.get("attends", [False] * share["layers"])]
    return ModelShape(
        family=share["family"],
        layers=tuple(map(LayerSpec.from_profile_key, keys)),
        final_norm=Norm.from_profile_key(share),
        vocab=share["vocab"],
        max_positions=share["max_positions"],
        learned_positions=not share["rotary"],
        head=share["head"],
        tied=share["tied"],
    )


def describe_software(cluster: ClusterConfig) -> str:
    """The login node cannot see into a container, so the settings that choose it stand for its versions."""
    own = f"torch {version('torch')}, megatron-core {version('megatron-core')}, engine {ENGINE_VERSION}"
    if cluster.launcher == "local" or not (cluster.python or cluster.site or cluster.wrapper):
        return own
    return f"{own}, {json.dumps([cluster.python, cluster.site, cluster.wrapper], sort_keys=True)}"


def _degrees(workload: Workload, model: str) -> list[int]:
    return workload.tensor_degrees(model) + (
        workload.wide_degrees(model) if workload.engine == "vllm" else []
    )


def _units(experiment: Experiment) -> dict[tuple[str, int] | None, list[Unit]]:
    """The units for each (model, tp). The devices' units are under None."""
    workload = experiment.workload
    config = experiment.config
    units: dict[tuple[str, int] | None, list[Unit]] = {None: [{"kind": "device"}]}
    if workload.node_size > 1:
        units[None].append({"kind": "collectives", "ranks": workload.node_size})
    if workload.nodes > 1:
        units[None].append({"kind": "network", "ranks": workload.node_size})
    for name, model in workload.models.items():
        folder = experiment.inputs.models[name].folder
        for tp in _degrees(workload, name):
            if isinstance(model, ModelShape):
                units[name, tp] = _transformer_units(model, Layout(tp=tp))
            else:
                units[name, tp] = (
                    [{"kind": "classifier", "folder": folder, **to_json(model)}] if folder else []
                )
    for call in filter(workload.uses_vllm, workload.graph.calls):
        name = workload.graph.calls[call].model
        for tp in _degrees(workload, name):
            units[name, tp] += _vllm_units(workload.shape_of(call), Layout(tp=tp), config.generation.python)
    context = {
        "device": config.cluster.device,
        "dtype": config.dtype,
        "hardware": experiment.inputs.hardware,
        "software": experiment.inputs.software or describe_software(config.cluster),
    }
    return {owner: [unit | {"context": context} for unit in group] for owner, group in units.items()}


def unit_path(cache_dir: str | Path, unit: Unit) -> Path:
    # Every interpreter has the same version of vLLM, so a profile stays valid under another interpreter.
    timed = {name: value for name, value in unit.items() if name not in ("python", "suffix")}
    digest = hashlib.sha256(json.dumps([FORMAT, timed], sort_keys=True).encode()).hexdigest()[:20]
    return Path(cache_dir) / f"{unit['kind']}-{digest}.json"


def store_unit(
    cache_dir: str | Path, unit: Unit, curves: Curves, device_name: str, device_memory_bytes: int
) -> None:
    stored = to_json(_Measured(device_name, device_memory_bytes, curves))
    # The cache may be shared, so its files leave out the site's settings, which may hold a secret.
    shown = unit | {"context": unit["context"] | {"software": unit["context"]["software"].split(", [")[0]}}
    write_json(unit_path(cache_dir, unit), {"format": FORMAT, "unit": shown, **stored})


def needed_curves(unit: Unit) -> list[str]:
    if unit["kind"] == "collectives":
        operations = "all_reduce", "reduce_scatter", "all_gather"
        return ["send", *(f"{name}/{size}" for name in operations for size in divisors(unit["ranks"])[1:])]
    names = list(_CURVES[unit["kind"]])
    if unit["kind"] == "layers" and "delta_net" in unit["shape"]:
        names.remove("layer_decode")  # only vLLM decodes with a delta net
    if unit["kind"] == "ends" and unit["shape"]["head"] == "lm":
        names.append("head_decode")
    if unit["kind"] == "device" and TRAITS[unit["context"]["device"]].packs_weights:
        names.append("pack")
    return names


def _read_unit(cache_dir: str | Path, unit: Unit) -> _Measured:
    path = unit_path(cache_dir, unit)
    measured = read_record(_Measured, path, newest_format=FORMAT)
    # A device without paged flash attention has the padded curve in place of the plain one.
    found = {name.removesuffix("_padded") for name in measured.curves}
    if missing := [name for name in needed_curves(unit) if name not in found]:
        raise UserError(f"{path} lacks the curve {missing[0]}")
    if unsound := [name for name, curve in measured.curves.items() if not curve.is_sound]:
        raise UserError(f"{path} has impossible values in the curve {unsound[0]}")
    if measured.device_memory_bytes <= 0:
        raise UserError(f"{path} has an impossible device_memory_bytes")
    return measured


def is_cached(cache_dir: str | Path, unit: Unit) -> bool:
    try:
        return unit_path(cache_dir, unit).exists() and bool(_read_unit(cache_dir, unit))
    except UserError as error:
        warn(f"{error}; it will be measured again")
        return False


def all_units(experiment: Experiment) -> list[Unit]:
    by_path = {unit_path("", unit): unit for group in _units(experiment).values() for unit in group}
    return list(by_path.values())


def _folder_of(experiment: Experiment, unit: Unit) -> str | Path:
    """Where a unit is stored. A unit that was unsteady or measured in mid-run stays in that run's folder."""
    own = experiment.folder.own_profile
    return own if unit_path(own, unit).exists() else experiment.config.profile.cache_dir


def missing_units(experiment: Experiment) -> list[Unit]:
    return [unit for unit in all_units(experiment) if not is_cached(_folder_of(experiment, unit), unit)]


def load_profile(experiment: Experiment) -> Profile:
    units = _units(experiment)
    curves: dict[tuple[str, int] | None, Curves] = {owner: {} for owner in units}
    for owner, group in units.items():
        for unit in group:
            measured = _read_unit(_folder_of(experiment, unit), unit)
            curves[owner] |= {name + unit.get("suffix", ""): curve for name, curve in measured.curves.items()}
            if unit["kind"] == "device":
                device = measured
    models = {owner: value for owner, value in curves.items() if owner is not None}
    return Profile("measured", device.device_name, device.device_memory_bytes, curves[None], models)


def cached_profile(experiment: Experiment) -> Profile | None:
    return None if missing_units(experiment) else load_profile(experiment)


def group_into_tasks(units: list[Unit]) -> list[list[Unit]]:
    """Independent array tasks: one for the devices, and one for each model width."""
    tasks: dict[Any, list[Unit]] = {}
    for unit in units:
        tasks.setdefault(unit["shape"]["hidden"] if "shape" in unit else None, []).append(unit)
    return list(tasks.values())
