"""The built-in engine with experts: it samples as Transformers does, and reports the same routes."""

import contextlib
import dataclasses
import io
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from real_hpc.core.limits import Paging
from real_hpc.generation.builtin.engine import BuiltinEngine
from real_hpc.generation.interface import Capacity, Request, run_requests
from real_hpc.generation.sampling import Sampling
from real_hpc.models.weights import StoredWeights
from real_hpc.parallel.groups import GroupFactory
from real_hpc.parallel.layout import Layout
from real_hpc.rollout.routes import RouteRecorder
from tests import standin
from tests.support.engines import errors, run_to_end
from tests.support.models import STOP_TOKENS, load_reference, load_shard, save_model
from tests.support.plain_replay import routes_of
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.slow
PAGING = Paging(page_tokens=4, prefill_tokens=16, burst_steps=3, pads_rows=True)
SETTINGS = Sampling(9, temperature=0.7, stop_tokens=tuple(STOP_TOKENS))
PROMPTS = (tuple(range(3, 14)), tuple(range(20, 28)))
"""The second prompt fills its pages, so all its responses write the slot of its last token."""
REQUESTS = [
    Request(PROMPTS[0], 0, routes_from=11),
    Request(PROMPTS[0], 1, routes_from=0),  # another response prefills its prompt
    Request(PROMPTS[1], 2),
    Request(PROMPTS[1], 3, response=(5, 6, 7), routes_from=10),
    Request(PROMPTS[1], 4, routes_from=0),
]
LAYOUTS = [Layout(tp=2, ep=2), Layout(first_rank=2, tp=2), Layout(pp=3), Layout(tp=2, pp=2, ep=2)]
"""The second of three stages has no experts."""


def new_engine(folder, layout, device, factory=None):
    pipeline = load_shard(folder, layout, device, factory=factory)
    if pipeline is None:
        return None, None
    pipeline.groups.open(device, "generate")
    capacity = Capacity(44, rows=4, reports_routes=True)  # so small that responses lose their pages
    return BuiltinEngine(pipeline.stage, pipeline.groups, capacity, PAGING), pipeline.stage


def with_a_reply(engine):
    """Every token ends a turn, in the middle of a burst. The first two turns get replies."""
    replies = iter([[5, 6], [7], []])
    due = []
    settings = dataclasses.replace(SETTINGS, stop_tokens=tuple(range(67)), takes_replies=True)
    engine.submit(0, REQUESTS[1], settings)
    while engine.is_busy:
        for output in engine.step(lambda wait: [due.pop()] if due else []):
            if output.awaits_reply:
                due.append((0, next(replies)))
    return output


def _generate_on_each_layout(device, folder):
    factory = GroupFactory(device)
    results = {}
    with contextlib.redirect_stderr(io.StringIO()) as said:
        for layout in LAYOUTS:
            engine, stage = new_engine(folder, layout, device, factory)
            if engine:
                layers = [at for at, number in enumerate((0, 2)) if str(number) in stage.layers]
                results[layout] = layers, [*run_requests(engine, REQUESTS, SETTINGS), with_a_reply(engine)]
    groups = factory.groups(Layout(pp=3))
    if groups:  # A response of one token has no routes, and a pass may have only such responses.
        recorder = RouteRecorder(groups, device)
        recorder.add(SimpleNamespace(number=7, routes=np.zeros((0, int(groups.place.pp != 1), 3), np.uint8)))
        assert recorder.finish()[7].shape == (0, 2, 3)
    assert "without CUDA graphs" not in said.getvalue()
    assert not (device.type == "cuda" and standin.ACTIVE) or standin.counters().replays > 0
    return results


def test_every_layout_reports_the_routes_of_transformers(tmp_path, device):
    folder = save_model(tmp_path / "model", "qwen3_moe")
    reference = load_reference(folder)
    by_rank = on_ranks(4, device, _generate_on_each_layout, folder)
    _, first = by_rank[0][LAYOUTS[0]]
    assert len({len(output.tokens) for output in first}) > 2 and len(first[-1].tokens) == 6
    for request, output in zip(REQUESTS, first):
        assert errors(reference, output, request.prompt + request.response).max() < 1e-4
    expected = [
        routes_of(reference, [*request.prompt, *request.response, *output.tokens][:-1]).sort(2).values.numpy()
        for request, output in zip([*REQUESTS, REQUESTS[1]], first)
    ]
    for layers, outputs in (result for results in by_rank for result in results.values()):
        assert [output.tokens for output in outputs] == [output.tokens for output in first]
        for request, output, routes in zip([*REQUESTS, REQUESTS[1]], outputs, expected):
            if request.routes_from is None:
                assert output.routes is None
            else:
                assert output.routes.dtype == np.uint8
                np.testing.assert_array_equal(np.sort(output.routes), routes[request.routes_from :, layers])


def _update_in_mid_response(device, folders):
    engine, stage = new_engine(folders[0], Layout(), device)
    engine.submit(0, REQUESTS[1], Sampling(9))
    assert not engine.step() and not engine.step()
    engine.sleep()
    stage.load(StoredWeights(folders[1], stage.shape))
    engine.update_weights(stage)
    return run_to_end(engine)[0]


def test_a_position_keeps_its_first_routes_when_newer_weights_prefill_it_again(tmp_path):
    sizes = {"num_experts": 264, "moe_intermediate_size": 4}
    folders = [
        save_model(tmp_path / str(seed), "qwen3_moe", seed=seed, fused=True, **sizes) for seed in (0, 1)
    ]
    [output] = on_ranks(1, "cpu", _update_in_mid_response, folders)
    old, new = (routes_of(load_reference(each), [*PROMPTS[0], *output.tokens][:-1]) for each in folders)
    first_new = len(PROMPTS[0]) - 1 + PAGING.burst_steps
    assert output.routes.dtype == np.uint16 and output.routes.max() > 255
    np.testing.assert_array_equal(
        np.sort(output.routes), np.sort(torch.cat([old[:first_new], new[first_new:]]))
    )
