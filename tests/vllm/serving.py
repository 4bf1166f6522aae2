"""Runs a check on every rank of a vLLM engine with any capacity, drafter or FP8."""

import dataclasses
from contextlib import closing
from unittest.mock import patch

from real_hpc.backend.traits import CPU, TRAITS
from real_hpc.core.files import read_json
from real_hpc.core.limits import KEPT_CHUNK_TOKENS
from real_hpc.generation.interface import Capacity
from real_hpc.generation.vllm.drafters import Drafter, drafter_from_config, with_checked_weights
from real_hpc.generation.vllm.engine import NO_SPEEDUPS, Placement, Speedups, VllmEngine
from real_hpc.models.families import shape_from_config
from real_hpc.models.weights import StoredWeights
from real_hpc.parallel.layout import Layout
from tests.support.models import load_shard
from tests.support.ranks import new_store, on_ranks

ROOMY = Capacity(cache_tokens=512, rows=8, sequence_tokens=80)
KEEPING = ROOMY._replace(kept_tokens=4 * KEPT_CHUNK_TOKENS)


def drafts_from(folder, tokens=3):
    if folder == "ngram":
        return Speedups(Drafter("ngram"), tokens)
    drafter = drafter_from_config(str(folder), read_json(folder / "config.json"))
    return Speedups(with_checked_weights(drafter), tokens)


def swap_weights(engine, stage, folder):
    stage.load(StoredWeights(folder, stage.shape))
    engine.update_weights(stage)


def _serve(device, check, python, folder, arguments, tp, capacity, speedups, prefill_tokens):
    has_experts = shape_from_config(read_json(folder / "config.json")).has_experts
    pipeline = load_shard(folder, Layout(tp=tp, ep=tp if has_experts else 1), device)
    stage = pipeline.stage
    # A step decodes past a stop string, as it does on a GPU.
    paging = dataclasses.replace(CPU.vllm_paging, burst_steps=4, prefill_tokens=prefill_tokens)
    with patch.dict(TRAITS, cpu=dataclasses.replace(CPU, vllm_paging=paging)):
        placement = Placement(python, new_store())
        engine = VllmEngine(stage.shape, pipeline.groups, device, stage.dtype, capacity, placement, speedups)
    with closing(engine):
        engine.sleep()
        engine.update_weights(stage)
        return check(engine, stage, folder, *arguments)


def serve(check, python, folder, *arguments, tp=1, capacity=ROOMY, speedups=NO_SPEEDUPS, prefill_tokens=1024):
    """Returns what the check returns on the first rank."""
    given = check, python, folder, arguments, tp, capacity, speedups, prefill_tokens
    return on_ranks(tp, "cpu", _serve, *given, timeout=300)[0]
