"""A response on vLLM goes on from a cache that waited on the host, as a loop over Transformers does."""

import dataclasses
import shutil
from contextlib import closing

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from real_hpc.core.files import read_json
from real_hpc.core.limits import KEPT_CHUNK_TOKENS
from real_hpc.generation.interface import LAST_REPLY, Capacity, Reply, Request, Turn, run_requests
from real_hpc.generation.stop_strings import StopStrings
from real_hpc.generation.vllm.engine import NO_SPEEDUPS, Placement, VllmEngine
from real_hpc.models.adapters import AdapterSource, starting_reader, with_adapters
from real_hpc.models.families import shape_from_config
from real_hpc.models.stage import Stage
from real_hpc.models.tensor_names import linear_modules
from real_hpc.models.weights import StoredWeights
from real_hpc.parallel.groups import GroupFactory
from real_hpc.parallel.layout import Layout
from tests.support.engines import PROMPT, SETTINGS, alone, errors
from tests.support.models import load_reference, save_adapter, save_model
from tests.support.plain import assert_matches_plain
from tests.support.plain_queue import PlainQueue
from tests.support.ranks import on_ranks
from tests.support.runs import metrics_of, run, tiny
from tests.vllm.serving import KEEPING, drafts_from, serve, swap_weights

pytestmark = pytest.mark.vllm
LONG = dataclasses.replace(SETTINGS, max_new_tokens=40)
# Each request that starts writes how many of its tokens must be computed before its last one.
COUNT_PREFILLS = """
import os
from vllm.v1.core.sched.scheduler import Scheduler

def schedule(scheduler, *arguments, schedule=Scheduler.schedule):
    step = schedule(scheduler, *arguments)
    with open(os.path.join({folder!r}, "prefills-" + os.environ["RANK"]), "a") as file:
        for request in step.scheduled_new_reqs:
            print(len(request.prefill_token_ids) - 1 - request.num_computed_tokens, file=file)
    return step

Scheduler.schedule = schedule
"""


@pytest.fixture
def python(forked_python, tmp_path):
    return forked_python(COUNT_PREFILLS.format(folder=str(tmp_path)))


def save_versions(folder, name="llama", **changes):
    return [save_model(folder / f"version-{seed}", name, seed=seed, **changes) for seed in range(3)]


def prefilled(folder):
    return sum(map(int, (folder.parent / f"prefills-{torch.distributed.get_rank()}").read_text().split()))


class PlainResponse:
    """Follows a response with Transformers' own cache."""

    def __init__(self, key, prompt=PROMPT):
        self.key = key
        self.prompt = prompt
        self.tokens = []
        self.cache = transformers.DynamicCache()

    def request(self, more, keeps_cache=True):
        limit = len(self.tokens) + more
        return Request(self.prompt, self.key, tuple(self.tokens), limit, keeps_cache=keeps_cache)

    @torch.no_grad()
    def error_of(self, output, model):
        """Takes an output's tokens, and returns the largest error of a sampled token's log-probability."""
        gaps = [0.0]
        for token, logprob in zip(output.tokens, output.logprobs):
            if logprob:  # a reply's token waits for the next pass
                unseen = torch.tensor([[*self.prompt, *self.tokens][self.cache.get_seq_length() :]])
                logits = model(unseen, past_key_values=self.cache, use_cache=True).logits[0, -1]
                gaps.append(abs(float((logits / SETTINGS.temperature).log_softmax(0)[token]) - logprob))
            self.tokens.append(token)
        return max(gaps)


def _rounds(engine, stage, folder, versions):
    group = [PlainResponse(key) for key in (-1, 1, 2)]
    # The rounds end inside a page, at a page's end, and inside the next page.
    for number, (version, more) in enumerate(zip(versions, (7, 18, 5))):
        model = load_reference(version)
        if number == 1:  # the next update finds the engine awake
            engine.sleep()
        swap_weights(engine, stage, version)
        before = number and prefilled(folder)
        outputs = run_requests(engine, [each.request(more) for each in group], LONG)
        assert [len(output.tokens) for output in outputs] == [more] * 3
        assert max(each.error_of(output, model) for each, output in zip(group, outputs)) < 1e-4
        assert number == 0 or prefilled(folder) == before
        # Another response with the same text finds nothing that older weights filled, or that follows it.
        text = (*PROMPT, *group[0].tokens)
        [other] = run_requests(engine, [Request(text, 9, max_tokens=2)], LONG)
        assert errors(model, other, text).max() < 1e-4
    assert errors(model, alone(engine, 1, max_tokens=2)).max() < 1e-4  # a kept key, without its tokens
    [output] = run_requests(engine, [group[0].request(2, keeps_cache=False)], LONG)
    assert group[0].error_of(output, model) < 1e-4
    [output] = run_requests(engine, [group[0].request(2)], LONG)
    assert errors(model, output, (*PROMPT, *group[0].tokens)).max() < 1e-4
    return outputs[0].checks


@pytest.mark.parametrize("name, tp, has_drafter", [("gemma3_text", 2, False), ("llama", 1, True)])
def test_a_kept_cache_matches_a_plain_loop_and_prefills_nothing_again(
    name, tp, has_drafter, python, tmp_path
):
    versions = save_versions(tmp_path, name, num_hidden_layers=3)
    speedups = drafts_from(versions[0]) if has_drafter else NO_SPEEDUPS
    checks = serve(_rounds, python, versions[0], versions, tp=tp, capacity=KEEPING, speedups=speedups)
    assert bool(checks) == has_drafter


def _turns(engine, stage, folder, versions):
    """An agent's turns each have their own key and limit, and go on from the cache of the first request."""
    plain = PlainResponse(7)
    turns = [(Turn(1, 3), Turn(2, 4, keeps_cache=True)), (Turn(2, 2), Turn(3, 3, keeps_cache=True))]
    for number, (version, (first, second)) in enumerate(zip(versions, turns)):
        swap_weights(engine, stage, version)
        before = number and prefilled(folder)
        engine.listen(dataclasses.replace(LONG, takes_replies=True), 1, len(PROMPT))
        due = [Reply(0, [], request=Request(PROMPT, plain.key, tuple(plain.tokens), turn=first))]
        while engine.is_busy:
            for output in engine.step(lambda wait, due=due: [due.pop()] if due else []):
                due.append(Reply(0, [5, 6], second) if output.awaits_reply else LAST_REPLY)
        assert len(output.tokens) == first.max_tokens + 2 + second.max_tokens
        assert plain.error_of(output, load_reference(version)) < 1e-4
        assert number == 0 or prefilled(folder) == before + 2


def test_turns_with_keys_of_their_own_go_on_from_a_kept_cache(python, tmp_path):
    versions = save_versions(tmp_path, num_hidden_layers=2)
    serve(_turns, python, versions[0], versions, capacity=KEEPING)


def _with_reply(engine, request, settings, reply):
    due = []
    engine.submit(0, request, settings)
    while engine.is_busy:
        for output in engine.step(lambda wait: [due.pop()] if due else []):
            if output.awaits_reply:
                due.append((0, reply))
    return output


def _tools(engine, stage, folder, versions):
    models = [load_reference(version) for version in versions]
    # Every turn ends at its third token, by a stop string that vLLM samples past.
    strings = StopStrings(["xxx"], lambda ids: "x" * len(ids))
    settings = dataclasses.replace(LONG, stop_strings=strings, takes_replies=True)
    response = PlainResponse(0)
    # A reply carries the response to its limit. Then it has two turns, and the second one fills a page.
    for version, model, more, reply in zip(versions, models, (5, 20, 4), ([5, 6], [7] * 15, [8])):
        engine.sleep()
        swap_weights(engine, stage, version)
        request = response.request(more, keeps_cache=version != versions[-1])
        request = dataclasses.replace(
            request, turn_start=len(response.tokens) - 2 * (version == versions[-1])
        )
        output = _with_reply(engine, request, settings, reply)
        assert len(output.tokens) == more and 0 in output.logprobs
        assert response.error_of(output, model) < 1e-4
    assert prefilled(folder) == len(PROMPT) - 1 + 2 + 15 + 1


def test_a_cache_lasts_through_a_tool_s_replies(python, tmp_path):
    # This window leaves the first page behind while vLLM samples past the last round's stop string.
    versions = save_versions(tmp_path, "mistral", sliding_window=35, num_hidden_layers=2)
    serve(_tools, python, versions[0], versions, capacity=KEEPING)


def _crowded(engine, stage, folder, versions):
    group = [PlainResponse(key, (3 + key, *PROMPT[1:])) for key in range(4)]
    rebuilt = []
    for version, more in zip(versions, (7, 20, 3)):
        model = load_reference(version)
        rebuilt.append(0)
        engine.sleep()
        swap_weights(engine, stage, version)
        for each, output in zip(group, run_requests(engine, [each.request(more) for each in group], LONG)):
            afresh = PlainResponse(each.key, (*each.prompt, *each.tokens))
            is_kept = each.error_of(output, model) < 1e-4
            # A response that loses its cache in the middle of a round ends with the present weights alone.
            assert is_kept or errors(model, output, afresh.prompt)[-1] < 1e-4
            if not is_kept:
                afresh.error_of(output, model)
                each.cache = afresh.cache
                rebuilt[-1] += 1
    return rebuilt


def test_only_a_response_that_finds_no_room_on_the_host_is_prefilled_again(python, tmp_path):
    """The device has five pages, and the host has room for three of the four responses."""
    versions = save_versions(tmp_path, num_hidden_layers=2)
    capacity = Capacity(1, 4, 80, kept_tokens=3 * KEPT_CHUNK_TOKENS)
    # In the second round two responses run at once, and each of them grows into a third page.
    # So vLLM preempts one, which then waits on the host too.
    assert serve(_crowded, python, versions[0], versions, capacity=capacity) == [0, 1, 1]


def _with_adapters(device, python, base, adapters):
    import peft

    groups = GroupFactory(device).groups(Layout(0, 1, 1, 1))
    shape = shape_from_config(read_json(base / "config.json"))
    sources = [AdapterSource(4, 6, list(linear_modules(shape)), folder=str(each)) for each in adapters]
    stage = Stage(with_adapters(shape, sources[0]), groups, device, torch.float32)
    placement = Placement(python)
    response = PlainResponse(0)
    with closing(
        VllmEngine(stage.shape, groups, device, stage.dtype, KEEPING, placement, drafts_from(base))
    ) as engine:
        for source in sources:
            engine.sleep()
            stage.load(starting_reader(stage.shape, source, StoredWeights(base, shape), 0))
            engine.update_weights(stage)
            [output] = run_requests(engine, [response.request(4)], LONG)
            model = peft.PeftModel.from_pretrained(load_reference(base), source.folder).merge_and_unload()
            assert response.error_of(output, model) < 1e-4
    assert prefilled(base) == len(PROMPT) - 1


def test_a_cache_lasts_through_new_adapters_with_drafts_and_a_sliding_window(python, tmp_path):
    base = save_model(tmp_path / "base", "mistral", num_hidden_layers=2)
    first = save_adapter(tmp_path / "first", base)
    second = shutil.copytree(first, tmp_path / "second")
    tensors = load_file(first / "adapter_model.safetensors")
    save_file({name: each.flip(0) for name, each in tensors.items()}, second / "adapter_model.safetensors")
    on_ranks(1, "cpu", _with_adapters, python, base, [first, second], timeout=300)


ROUNDS = ["batch_size=3", "iterations=3", "algorithm.group_size=3", "rollout.round_tokens=3"]


def test_a_whole_run_with_drafts_matches_plain_torch(assets, with_vllm, tmp_path):
    overrides = [*tiny(assets, "grpo"), *ROUNDS, "rollout.keep_cache=true", *with_vllm]
    overrides += [f"generation.drafter={assets}/actor", "plan.cache_tokens=1024"]
    folder = run(tmp_path / "run", overrides, ranks=2)
    assert_matches_plain(folder, PlainQueue(assets, folder.read_config()).run())
    assert all(1 <= accepted <= 3 for accepted in metrics_of(folder, "accepted_tokens"))
