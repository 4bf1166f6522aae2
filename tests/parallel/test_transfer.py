"""Reallocation, data transfer and offload."""

import dataclasses
import random
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from real_hpc.backend.collectives import exchanging
from real_hpc.models.families import shape_from_config
from real_hpc.models.stage import Stage
from real_hpc.parallel.groups import GroupFactory
from real_hpc.parallel.layout import Layout
from real_hpc.parallel.offload import Offloadable
from real_hpc.parallel.reallocation import Reallocation, parameter_routes
from real_hpc.parallel.row_transfer import move_rows, move_words
from real_hpc.planning.plans.workload import divisors
from tests.support.models import CONFIGS, LORA, SHAPE, SIZES
from tests.support.ranks import on_ranks

GPT2 = shape_from_config(CONFIGS["gpt2"][1] | {"model_type": "gpt2", "n_embd": 24, "n_head": 12})
SHAPES = [
    SHAPE,
    shape_from_config(SIZES | {"model_type": "qwen3", "tie_word_embeddings": True}),
    dataclasses.replace(SHAPE, head="value"),
    GPT2,
]
WITH_EXPERTS = shape_from_config(
    SIZES
    | {
        "model_type": "glm4_moe",
        "num_key_value_heads": 1,
        "n_routed_experts": 12,
        "moe_intermediate_size": 12,
    }
)
BUCKET_BYTES = 4000


def random_layout(chance, ranks):
    while True:
        dp, tp, pp = chance.randint(1, 3), chance.randint(1, 4), chance.randint(1, 4)
        if dp * tp * pp <= ranks:
            return Layout(chance.randint(0, ranks - dp * tp * pp), dp, tp, pp)


def divided_layout(chance, shape, zero3):
    while True:
        layout = random_layout(chance, 6)._replace(ep=chance.choice([1, 2, 4]), zero3=bool(zero3))
        if layout.dp > zero3 and not layout.stage_size % layout.ep and not shape.split_error(layout):
            return layout


def held(shape, layout, rank):
    """For each parameter, a mask of the elements that a rank holds."""
    masks = {
        parameter.name: torch.zeros(parameter.shape, dtype=torch.bool)
        for parameter in shape.stage_parameters()
    }
    if rank in layout.ranks:
        place = layout.place(rank)
        for parameter in shape.stage_parameters(layout.pp, place.pp):
            span = parameter.span(layout, place)
            masks[parameter.name].narrow(parameter.dim, span.start, len(span)).fill_(True)
    return masks


def kept(stage, whole):
    """The numbers in `whole` of the elements that a stage keeps."""
    parts = [stage.kept(name) for name in stage.slices] if stage else []
    numbers = set()
    for parameter, span, elements, _ in parts:
        own = torch.arange(whole[parameter.name].numel()).view(parameter.shape)
        own = own.narrow(parameter.dim, span.start, len(span)).flatten().tolist()
        numbers |= {(parameter.name, own[element]) for element in elements}
    return numbers


def _reallocate(device, cases):
    rank, factory, outcomes = dist.get_rank(), GroupFactory(device), []
    for shape, source, target, dtype in cases:
        generator = torch.Generator().manual_seed(0)
        whole = {
            p.name: torch.randn(p.shape, generator=generator).to(device, dtype)
            for p in shape.stage_parameters()
        }

        def read(parameter, span, whole=whole):
            return whole[parameter.name].narrow(parameter.dim, span.start, len(span))

        old, new = (
            (groups := factory.groups(each)) and Stage(shape, groups, device, dtype)
            for each in (source, target)
        )
        if old:
            old.load(read)
        with patch("real_hpc.parallel.reallocation.exchanging", side_effect=exchanging) as spy:
            Reallocation(parameter_routes(shape, source, target, 3), old, new, BUCKET_BYTES).run()
        rounds = [
            [sum(op.tensor.nbytes for op in each.args[0] if op.op is kind) for each in spy.call_args_list]
            for kind in (dist.irecv, dist.isend)
        ]
        before, after = held(shape, source, rank), held(shape, target, rank)
        missing = sum(int((after[name] & ~before[name]).sum()) for name in whole) * dtype.itemsize
        if source.zero3 or target.zero3:
            missing = len(kept(new, whole) - kept(old, whole)) * dtype.itemsize
        exact = not new or all(
            torch.equal(values, read(parameter, span).flatten()[elements.start :][: len(elements)])
            for parameter, span, elements, values in map(new.kept, new.slices)
        )
        outcomes.append((exact, sum(rounds[0]), missing, max(rounds[0] + rounds[1], default=0)))
    return outcomes


@pytest.mark.slow
def test_reallocation_is_bit_for_bit_and_moves_only_missing_bytes(device):
    chance = random.Random(0)
    cases = [
        (
            chance.choice(SHAPES),
            random_layout(chance, 6),
            random_layout(chance, 6),
            chance.choice([torch.float32, torch.bfloat16]),
        )
        for _ in range(40)
    ]
    cases.append((SHAPES[1], Layout(0, 2, 3, 1), Layout(0, 1, 2, 3), torch.float32))
    for _ in range(8):
        layouts = [random_layout(chance, 6) for _ in range(2)]
        layouts = [each._replace(ep=chance.choice(divisors(each.stage_size))) for each in layouts]
        cases.append((WITH_EXPERTS, *layouts, torch.float32))
    for number in range(12):
        shape = [*SHAPES, LORA, WITH_EXPERTS][number % 6]
        layouts = [divided_layout(chance, shape, zero3) for zero3 in ((1, 0), (0, 1), (1, 1))[number // 4]]
        cases.append((shape, *layouts, torch.float32))
    for outcomes in on_ranks(6, device, _reallocate, cases):
        for case, (exact, received, missing, largest_round) in zip(cases, outcomes):
            assert exact and received == missing and largest_round <= BUCKET_BYTES, case


@given(st.randoms(use_true_random=False), st.sampled_from(SHAPES))
def test_a_receiver_takes_from_its_own_node_when_it_can(chance, shape):
    source, target = random_layout(chance, 16), random_layout(chance, 16)
    masks = {rank: held(shape, source, rank) for rank in range(16)}
    dims = {parameter.name: parameter.dim for parameter in shape.stage_parameters()}
    for (sender, receiver), pieces in parameter_routes(shape, source, target, 4).items():
        name, span, _ = pieces[0]
        holders = [
            rank for rank in source.ranks if masks[rank][name].narrow(dims[name], span.start, len(span)).all()
        ]
        assert sender in holders
        assert sender // 4 == receiver // 4 or all(rank // 4 != receiver // 4 for rank in holders)


def test_sending_is_spread_over_the_replicas():
    routes = parameter_routes(SHAPE, Layout(0, 4, 1, 1), Layout(4, 4, 1, 1), 4)
    assert sorted(sender for sender, _ in routes) == [0, 1, 2, 3]


@given(st.integers(1, 90), st.integers(1, 90), st.integers(10, 10**5))
def test_stages_cover_all_layers_and_none_is_empty(layers, pp, vocab):
    stages = shape_from_config(SIZES | {"num_hidden_layers": layers, "vocab_size": vocab}).stage_layers(
        min(pp, layers)
    )
    assert [layer for stage in stages for layer in stage] == list(range(layers)) and all(stages)


def _move_data(device, cases):
    rank = dist.get_rank()
    for source, target, size in cases:
        whole = {
            "ids": torch.arange(size * 6, device=device).view(size, 2, 3),
            "flag": torch.arange(size, device=device) % 2 == 0,
        }

        def share(layout, whole=whole, size=size):
            rows = layout.rows(layout.place(rank).dp, size)
            return {
                key: value[rows.start : rows.stop] for key, value in whole.items() if rank in layout.ranks
            }

        torch.testing.assert_close(
            move_rows(share(source), list(whole), source, target, size, 2, device), share(target)
        )
        rows = [[np.arange(row * 7 % 30, dtype=np.int32), np.array([row], np.int32)] for row in range(size)]

        def words(layout, rows=rows, size=size):
            own = layout.rows(layout.place(rank).dp, size) if rank in layout.ranks else []
            return [rows[row] for row in own]

        with patch("real_hpc.parallel.row_transfer.BUCKET_BYTES", 200):
            moved = move_words(words(source), source, target, size, 2, device)
        assert moved.is_cpu
        assert moved.tolist() == [word for row in words(target) for word in np.concatenate(row).tolist()]
    return len(cases)


def test_data_reaches_every_rank_that_needs_it(device):
    chance = random.Random(1)
    cases = [
        (random_layout(chance, 4), random_layout(chance, 4), chance.choice([1, 2, 5, 7])) for _ in range(60)
    ]
    assert on_ranks(4, device, _move_data, cases) == [60] * 4


@pytest.mark.parametrize("changes", [False, True])
def test_offload_frees_memory_and_brings_views_back(changes, device):
    buffer = torch.arange(12.0, device=device)
    views = [buffer[:4], buffer[4:].view(2, 4)]
    memory = Offloadable(views, buffer.device, changes=changes)
    for added in range(3):
        memory.release()
        assert buffer.untyped_storage().nbytes() == 0
        memory.restore()
        assert views[1][1, 3] == 11 + added * changes
        buffer += changes
