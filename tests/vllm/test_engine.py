"""vLLM behind the engine interface, against Transformers and PEFT. Each of its silent traps has a check."""

import dataclasses
import json
import os
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
import torch

from real_hpc.backend.traits import CPU, TRAITS
from real_hpc.core.errors import UserError
from real_hpc.core.files import read_json
from real_hpc.generation.interface import Capacity, Request, run_requests
from real_hpc.generation.vllm import weights
from real_hpc.generation.vllm.engine import Placement, VllmEngine
from real_hpc.generation.vllm.messages import Step
from real_hpc.generation.vllm.process import Child
from real_hpc.models.adapters import AdapterSource, starting_reader, with_adapters
from real_hpc.models.families import shape_from_config
from real_hpc.models.stage import Stage
from real_hpc.models.tensor_names import linear_modules
from real_hpc.models.weights import RandomWeights, StoredWeights
from real_hpc.parallel.groups import GroupFactory
from real_hpc.parallel.layout import Layout
from real_hpc.planning.profiling.cache import _vllm_units, shape_to_time
from tests.support import engines
from tests.support.engines import PROMPT, SETTINGS, alone, errors
from tests.support.models import load_reference, load_shard, save_adapter, save_model
from tests.support.ranks import new_store, on_ranks

pytestmark = pytest.mark.vllm
CAPACITY = Capacity(cache_tokens=96, rows=8, sequence_tokens=64)


def start(stage, groups, python, folder):
    placement = Placement(python, new_store())
    engine = VllmEngine(stage.shape, groups, stage.device, stage.dtype, CAPACITY, placement)
    engine.sleep()
    engine.update_weights(stage)
    return engine


def _with_engine(device, check, python, folder, tp, *arguments):
    pipeline = load_shard(folder, Layout(0, 1, tp, 1), device)
    # Tensors are split over many buckets, and a step decodes past a stop string, as both are on a GPU.
    traits = dataclasses.replace(CPU, vllm_paging=dataclasses.replace(CPU.vllm_paging, burst_steps=3))
    with (
        patch("real_hpc.generation.vllm.process.BUCKET_BYTES", 4000),
        patch.dict(TRAITS, cpu=traits),
        closing(start(pipeline.stage, pipeline.groups, python, folder)) as engine,
    ):
        return check(engine, pipeline.stage, folder, *arguments)


def with_engine(check, python, folder, tp=1, *arguments):
    return on_ranks(tp, "cpu", _with_engine, check, python, folder, tp, *arguments, timeout=400)


@pytest.fixture
def model(tmp_path):
    folder = save_model(tmp_path / "model")
    unwanted = {"eos_token_id": list(range(50)), "temperature": 0.1, "top_k": 2, "repetition_penalty": 2.0}
    (folder / "generation_config.json").write_text(json.dumps(unwanted | {"do_sample": True}))
    return folder


def _interface(engine, stage, folder, other):
    engines.check_late_submissions_and_aborts(engine)
    engines.check_an_update_in_mid_response(engine, stage, [folder, other], steps=3)
    engines.check_stops_and_replies(engine, folder)


@pytest.mark.parametrize("tp", [1, 2])
def test_it_takes_submissions_aborts_and_updates_at_any_time(tp, python, model, tmp_path):
    with_engine(_interface, python, model, tp, save_model(tmp_path / "new", seed=5))


def _sampling(engine, stage, folder):
    reference = load_reference(folder)

    def ranks_of(completion):
        tokens = torch.tensor(completion.tokens)
        logits = reference(torch.tensor([[*PROMPT, *completion.tokens]])).logits[0, len(PROMPT) - 1 : -1]
        return (logits > logits.gather(1, tokens[:, None])).sum(1)

    changes = [{}, {"top_k": 3}, {"top_p": 0.3}, {"greedy": True}, {"top_k": 10**6}]
    plain, top_k, top_p, greedy, all_kept = completions = [
        alone(engine, 1, dataclasses.replace(SETTINGS, **change)) for change in changes
    ]
    for completion in completions:  # after the temperature, and before any truncation
        assert len(completion.tokens) == 20 and errors(reference, completion).max() < 1e-4
    assert ranks_of(greedy).max() == 0 and ranks_of(top_k).max() == 2 and all_kept.tokens == plain.tokens
    assert 0 < ranks_of(top_p).max() < ranks_of(plain).max()


def test_log_probabilities_follow_our_settings_and_no_default(python, model):
    with_engine(_sampling, python, model)


def _seeds(engine, stage, folder):
    keys = [-1, 0, 1, 2**63 - 2, -(2**63) + 7]
    # Five responses at full length do not fit the cache, so vLLM preempts some.
    prompts = [(3 + number, *PROMPT[1:]) for number in range(5)]
    requests = [Request(prompt, key) for prompt, key in zip(prompts, keys)]
    together = [tuple(each.tokens) for each in run_requests(engine, requests, SETTINGS)]
    for request, tokens in zip(requests, together):
        [rest] = run_requests(engine, [dataclasses.replace(request, response=tokens[:7])], SETTINGS)
        assert tuple(rest.tokens) == tokens[7:]
    assert len({tuple(alone(engine, key).tokens) for key in keys}) == 5
    return together


def test_a_key_gives_the_same_tokens_batched_preempted_resumed_and_at_any_tp(python, model):
    [expected] = with_engine(_seeds, python, model)
    assert with_engine(_seeds, python, model, 2) == [expected] * 2


def _limits(engine, stage, folder):
    assert len(alone(engine, 0, dataclasses.replace(SETTINGS, max_new_tokens=24)).tokens) == 24
    with pytest.raises(UserError, match="65 tokens, and vLLM was started for 64"):
        alone(engine, 0, dataclasses.replace(SETTINGS, max_new_tokens=25))
    engine.submit(0, Request(PROMPT, 0), SETTINGS)
    first_step = engine.child.call(Step([], list(engine._submitted.values()), 1))
    assert not first_step.progress, "tokens must come one step late, as they do on a GPU"


def test_no_response_is_cut_short_and_the_tests_schedule_ahead(python, model):
    with_engine(_limits, python, model)


def _update_without(engine, stage, folder, missing):
    def pieces(*arguments, all_pieces=weights._pieces):
        return (each for each in all_pieces(*arguments) if missing not in each[0].name)

    with patch.object(weights, "_pieces", pieces), pytest.raises(RuntimeError) as raised:
        engine.update_weights(stage)
    return str(raised.value)


@pytest.mark.parametrize(
    "missing, named", [("3.self_attn.k_proj", "3.self_attn.qkv"), ("model.norm", "model.norm")]
)
def test_an_incomplete_update_names_what_it_left_out(missing, named, python, model):
    [message] = with_engine(_update_without, python, model, 1, missing)
    assert "left out" in message and named in message


def _error(engine, stage, folder):
    return errors(load_reference(folder), alone(engine, 3)).max()


@pytest.mark.parametrize(
    "name, tp, changes",
    [
        ("llama2", 4, {}),  # the last rank's share of the vocabulary is all padding
        ("llama3", 1, {}),
        ("mistral", 1, {"vocab_size": 128}),
        ("qwen2", 2, {"use_sliding_window": False, "vocab_size": 128}),
        ("qwen2", 1, {"max_window_layers": 0}),
        ("qwen3", 2, {}),
        ("gpt2", 2, {}),
        ("smollm3", 2, {}),
        ("olmo3", 2, {}),
        ("gemma3", 2, {}),
        ("llama", 1, {"max_position_embeddings": 16}),
    ],
)
def test_each_family_gives_the_log_probabilities_of_transformers(name, tp, changes, python, tmp_path):
    assert max(with_engine(_error, python, save_model(tmp_path / name, name, **changes), tp)) < 1e-4


def _start_as_profiled(device, python, folder, units):
    groups = GroupFactory(device).groups(Layout())
    for unit in units:
        stage = Stage(shape_to_time(unit), groups, device, torch.float32)
        stage.load(RandomWeights(0))
        with closing(start(stage, groups, python, folder)) as engine:
            assert len(alone(engine, 0, dataclasses.replace(SETTINGS, max_new_tokens=2)).tokens) == 2


@pytest.mark.parametrize("name", ["smollm3", "olmo3", "gemma3", "glm4_moe", "qwen3_5_moe_text"])
def test_it_serves_the_share_of_a_layer_that_a_profile_times(name, python, tmp_path):
    shape = shape_from_config(read_json(save_model(tmp_path / name, name) / "config.json"))
    units = _vllm_units(dataclasses.replace(shape, vocab=128), Layout(tp=2), python)
    on_ranks(
        1, "cpu", _start_as_profiled, python, tmp_path, units[: 2 if name == "glm4_moe" else 1], timeout=400
    )


def _adapters(device, python, base, adapter, merged, modules=5 * 7, settings=SETTINGS):
    shape = shape_from_config(read_json(base / "config.json"))
    groups = GroupFactory(device).groups(Layout(tp=2, ep=2 if shape.has_experts else 1))
    source = AdapterSource(4, 6, list(linear_modules(shape)), folder=str(adapter))
    stage = Stage(with_adapters(shape, source), groups, device, torch.float32)
    stage.load(
        starting_reader(stage.shape, dataclasses.replace(source, folder=None), StoredWeights(base, shape), 0)
    )
    with closing(start(stage, groups, python, base)) as engine:
        assert errors(load_reference(base), alone(engine, 0, settings)).max() < 1e-4
        stage.load(starting_reader(stage.shape, source, StoredWeights(base, shape), 0))
        for _ in range(2):  # a B that was scaled in place would show the second time
            engine.sleep()
            with patch.object(Child, "call", autospec=True, side_effect=Child.call) as spy:
                engine.update_weights(stage)
            assert errors(load_reference(merged), alone(engine, 0, settings)).max() < 1e-4
        sent = [piece.name for call in spy.call_args_list for piece in getattr(call.args[1], "pieces", [])]
        assert len(sent) == 2 * modules and all(".lora_" in name for name in sent)
        without = alone(engine, 0, dataclasses.replace(settings, with_adapters=False))
        assert (
            errors(load_reference(base), without).max() < 1e-4 < errors(load_reference(merged), without).max()
        )


@pytest.mark.parametrize(
    "name, changes",
    [("llama", {}), ("qwen2", {"use_sliding_window": False}), ("smollm3", {}), ("olmo3", {}), ("gemma3", {})],
)
def test_only_adapters_are_sent_and_their_base_survives_sleep(name, changes, python, tmp_path):
    import peft

    base = save_model(tmp_path / "base", name, **changes)
    adapter = save_adapter(tmp_path / "adapter", base)
    peft.PeftModel.from_pretrained(load_reference(base), adapter).merge_and_unload().save_pretrained("merged")
    on_ranks(2, "cpu", _adapters, python, base, adapter, tmp_path / "merged", timeout=400)


@pytest.mark.parametrize(
    "name, layers, modules",
    [("glm4_moe", {}, 2 * 7), ("qwen3_5_moe_text", {"full_attention_interval": 2}, 9 + 7)],
)
def test_adapters_beside_routed_experts_and_on_a_delta_net(name, layers, modules, python, tmp_path):
    import peft

    base = save_model(tmp_path / "base", name, num_hidden_layers=2, **layers)
    targets = list(linear_modules(shape_from_config(read_json(base / "config.json"))))
    adapter = save_adapter(tmp_path / "adapter", base, targets)
    peft.PeftModel.from_pretrained(load_reference(base), adapter).merge_and_unload().save_pretrained("merged")
    short = dataclasses.replace(SETTINGS, max_new_tokens=3)
    on_ranks(2, "cpu", _adapters, python, base, adapter, tmp_path / "merged", modules, short, timeout=400)


# It refuses what it records, so that a failing test reaches nothing either.
WATCH_THE_NETWORK = """
import os, sys
from vllm import LLM

def refuse(event, arguments):
    host = arguments[0] if event != "socket.connect" else arguments[1]
    host = host[0] if isinstance(host, tuple) else host if event != "socket.connect" else None
    if host not in (None, "127.0.0.1", "::1", "localhost"):
        print(event, host, file=open(os.environ["REACHED"], "a"))
        raise PermissionError(host)

watched = ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname")
sys.addaudithook(lambda event, arguments: event in watched and refuse(event, arguments))

def start(llm, *arguments, start=LLM.__init__, **options):
    from vllm import envs
    from vllm.usage.usage_lib import is_usage_stats_enabled
    from vllm.utils import flashinfer

    assert not is_usage_stats_enabled() and not flashinfer.supports_trtllm_attention()
    start(llm, *arguments, **options)
    assert llm.llm_engine.vllm_config.cache_config.gpu_memory_utilization == 0.01
    assert not envs.VLLM_ALLREDUCE_USE_FLASHINFER  # On GPUs it would need nvcc.

LLM.__init__ = start
"""


def _listeners(engine, stage, folder):
    alone(engine, 0)
    child = psutil.Process(engine.child.process.pid)
    sockets = [each for process in (child, *child.children(True)) for each in process.net_connections()]
    addresses = [address for each in sockets for address in (each.laddr, each.raddr) if address]
    return {address.ip.removeprefix("::ffff:") for address in addresses}  # the store is reached through IPv6


def _in_environment(device, environment, *arguments):
    os.environ.update(environment)
    return _with_engine(device, *arguments)


def test_it_stays_on_loopback_and_writes_nothing_at_home(real_python, model, tmp_path):
    home, scratch = tmp_path / "home", tmp_path / ("a_long_name_" * 9)
    for folder in (home, scratch):
        folder.mkdir()
    Path("planted.py").write_text(WATCH_THE_NETWORK)
    environment = {"PLANTED_IN_VLLM": f"{tmp_path}/planted.py", "REACHED": f"{tmp_path}/reached"}
    environment |= {"HOME": str(home), "XDG_CACHE_HOME": str(home), "TMPDIR": str(scratch)}
    found = on_ranks(2, "cpu", _in_environment, environment, _listeners, real_python, model, 2, timeout=500)
    assert found == [{"127.0.0.1"}] * 2
    assert not Path("reached").exists() and not list(home.iterdir())


# Each child finds no other in its node's shared memory, and notes the ports on which it listens.
AS_ON_TWO_NODES = """
import os, psutil
import torch.distributed as dist
from vllm import LLM
from vllm.distributed import parallel_state

parallel_state.in_the_same_node_as = lambda group, source_rank=0: [
    rank == source_rank for rank in range(dist.get_world_size(group))
]

def start(llm, *arguments, start=LLM.__init__, **options):
    start(llm, *arguments, **options)
    group = parallel_state.get_tp_group()
    assert parallel_state.get_node_count() == 2 and group.broadcast_object(group.rank) == 0
    assert group.mq_broadcaster is None and os.environ["GLOO_SOCKET_IFNAME"] == "lo"
    sockets = psutil.Process().net_connections()
    assert {each.laddr.ip.removeprefix("::ffff:") for each in sockets} == {"127.0.0.1"}

LLM.__init__ = start
"""


def _on_two_nodes(device, python, folder):
    pipeline = load_shard(folder, Layout(tp=2), device)
    stage = pipeline.stage
    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    placement = Placement(python, new_store(), address="127.0.0.1")
    with closing(
        VllmEngine(stage.shape, pipeline.groups, device, stage.dtype, CAPACITY, placement)
    ) as engine:
        engine.update_weights(stage)
        return _error(engine, stage, folder)


def test_across_nodes_it_listens_only_for_gloo_at_the_nodes_address(forked_python, tmp_path):
    model = save_model(tmp_path / "model", num_hidden_layers=1, num_key_value_heads=1)
    assert max(on_ranks(2, "cpu", _on_two_nodes, forked_python(AS_ON_TWO_NODES), model, timeout=400)) < 1e-4
