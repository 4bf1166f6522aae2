"""Prices a call of any kind of model."""

import numpy as np

from real_hpc.core.config import HardwareConfig
from real_hpc.models.blocks.block import Numbers
from real_hpc.models.spec import ModelShape
from real_hpc.parallel.layout import Layout
from real_hpc.planning.estimate import cost, memory, vllm
from real_hpc.planning.estimate.generation import GenerationCost
from real_hpc.planning.estimate.profile import Profile
from real_hpc.planning.estimate.roofline import Roofline
from real_hpc.planning.plans.plan import CallPlan
from real_hpc.planning.plans.tables import Table, call_rows
from real_hpc.planning.plans.workload import Workload


def priced_rows(workload: Workload, profile: Profile | None, name: str, plan: CallPlan) -> Table:
    """A generate call's plan must state its caches' sizes. Without a profile, the seconds stay 0."""
    model = workload.model_of(name)
    rows = call_rows(workload, name, plan)
    if isinstance(model, ModelShape):
        memory.fill_sharded_memory(rows, model, workload, name, plan)
        if not workload.keeps_copies(workload.graph.calls[name].model):
            stages = model.stages(plan.layout)
            rows.moved_expert_share = max(stages.expert_elements) / max(stages.elements)
        if profile and workload.graph.calls[name].kind == "generate":
            rows.seconds = GenerationCost.of_call(workload, profile, name, plan)
        elif profile:
            rows.seconds = cost.sharded_seconds(model, workload, profile, name, plan)
    else:
        memory.fill_unsharded_memory(rows, model, workload, name, plan)
        if profile:
            rows.seconds = cost.unsharded_seconds(model, workload, profile, name, plan)
    rows.seconds *= workload.batches_per_iteration(name)
    if workload.runs_in_background(name):
        rows.background_seconds = rows.seconds
        last_group = workload.graph.calls[name].responses * (workload.function_seconds or 0.0)
        rows.seconds = np.minimum(rows.seconds, last_group)
    if workload.uses_vllm(name):
        vllm.fill_engine_memory(rows, workload, name, plan)
        if profile:
            vllm.fill_engine_seconds(rows, workload, profile, name, plan.layout)
    return rows


def needed_bytes(rows: Table) -> Numbers:
    """The least that each call needs on a device. We may free our weights before vLLM wakes its cache."""
    engine = rows.engine_asleep_bytes + rows.engine_weight_bytes
    weights_or_cache = np.maximum(rows.weight_bytes, rows.engine_active_bytes)
    return engine + weights_or_cache + rows.state_bytes + rows.active_bytes


def analytic_profile(workload: Workload, hardware: HardwareConfig, device_memory_bytes: int) -> Profile:
    roofline = Roofline(hardware, workload.dtype_bytes)
    models = {}
    for name, model in workload.models.items():
        for tp in workload.tensor_degrees(name) + workload.wide_degrees(name):
            if isinstance(model, ModelShape):
                models[name, tp] = roofline.model_curves(model, Layout(tp=tp))
            else:
                models[name, tp] = roofline.classifier_curves(model)
    device = roofline.device_curves(workload.node_size)
    return Profile("analytic", hardware.name, device_memory_bytes, device, models)
