"""Which engine the launch takes. None of this needs vLLM: only its package's metadata is there."""

import json
import os
import sys
import venv
from pathlib import Path

import pytest
import torch

from real_hpc.backend.device import check_fp8_runs_on
from real_hpc.core.errors import UserError
from real_hpc.core.files import write_atomically
from real_hpc.experiment import Experiment
from real_hpc.generation.vllm.support import PYTHON_VARIABLE, VERSION, model_problem
from real_hpc.launchers.preflight import drafter, fetch, hub
from real_hpc.models.families import shape_from_config
from real_hpc.planning.plans.vllm_splits import split_problem
from real_hpc.planning.search.splits import splits_of
from tests.support.drafters import save_eagle
from tests.support.models import CONFIGS, EXPERT_CONFIGS, VOCAB, save_model, word_tokenizer
from tests.support.planning import experiment_of
from tests.support.runs import call, prepare, tiny, write_plan

ON_GPUS = ["algorithm=grpo", "cluster=dgx_h100", "model@actor=qwen2_5_7b", "reward.function=gsm8k"]


def python_with(version):
    venv.create(version, symlinks=True)
    [packages] = Path(version).glob("lib/*/site-packages")
    write_atomically(packages / f"vllm-{version}.dist-info/METADATA", f"Name: vllm\nVersion: {version}\n")
    return f"generation.python={version}/bin/python"


def test_auto_takes_the_supported_vllm_for_bfloat16_on_gpus(capsys):
    generation = experiment_of(*ON_GPUS, python_with(VERSION)).config.generation
    assert (generation.engine, generation.python) == ("vllm", f"{Path.cwd()}/{VERSION}/bin/python")
    assert f"Generation: vLLM {VERSION}." in capsys.readouterr().out


@pytest.mark.parametrize(
    "version, settings, reason",
    [
        (VERSION, ["dtype=float32"], "only for bfloat16 on GPUs"),
        (VERSION, ["generation.temperature=0.001"], "would raise generation.temperature"),
        (VERSION, ["plan=symmetric", "plan.pp=2"], "needs pp=1"),
        (VERSION, ["plan.file=plan.json"], "needs pp=1"),
        (VERSION, ["runtime.deterministic=true"], "does not reach vLLM's kernels"),
        (VERSION, ["lora.rank=1024"], "rank 512 at most"),
        ("0.35.0", [], "has vLLM 0.35.0"),
        (f"{VERSION}+cpu", [], "built for cpu"),
        (VERSION, [f"generation.python={sys.executable}"], "is not installed"),
    ],
)
def test_auto_says_why_it_takes_the_built_in_engine(version, settings, reason, capsys):
    calls = {"actor_generate": call(pp=2), "reward_infer": call(), "actor_train": call(tp=4)}
    write_plan(Path("plan.json"), calls)
    experiment = experiment_of(*ON_GPUS, "algorithm.kl_coef=0", python_with(version), *settings)
    assert experiment.config.generation.engine == experiment.workload.engine == "builtin"
    assert reason in capsys.readouterr().out


def test_planning_takes_vllm_without_it_being_installed():
    assert experiment_of(*ON_GPUS, "generation.engine=vllm").workload.uses_vllm("actor_generate")


@pytest.mark.parametrize(
    "settings, message",
    [
        ([f"generation.python={sys.executable}"], f"not installed.*vllm=={VERSION}"),
        (["generation.python=no/such/python"], "does not run as a Python"),
        (["generation.temperature=0.005"], "would raise"),
        (["actor.path=gpt2", "lora.rank=2"], "no LoRA for GPT-2"),
    ],
)
def test_vllm_is_refused_before_queueing_where_it_cannot_serve(settings, message, assets, tmp_path):
    save_model(tmp_path / "gpt2", "gpt2")
    overrides = [*tiny(assets, "grpo"), "generation.engine=vllm", python_with(f"{VERSION}+cpu"), *settings]
    with pytest.raises(UserError, match=message):
        prepare(tmp_path / "run", overrides)


def test_a_plan_that_generates_on_a_pipeline_is_refused(assets, tmp_path):
    overrides = [*tiny(assets, "grpo"), "algorithm.kl_coef=0", "generation.engine=vllm"]
    calls = {"actor_generate": call(pp=2), "reward_infer": call(), "actor_train": call()}
    with pytest.raises(UserError, match="vLLM generates only with pp=1"):
        prepare(tmp_path / "run", [*overrides, python_with(f"{VERSION}+cpu")], calls=calls, ranks=2)


@pytest.fixture(scope="module")
def drafters(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafters")
    save_model(folder / "small", num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1)
    save_model(folder / "experts", "mixtral", num_hidden_layers=1)
    save_model(folder / "delta", "qwen3_5_text")
    save_model(folder / "no_attention", "qwen3_5_text", num_hidden_layers=2)
    save_model(folder / "wide", num_hidden_layers=1, vocab_size=128)
    save_model(folder / "windowed", "mistral", num_hidden_layers=1)
    save_model(folder / "learned", "gpt2", n_layer=1, n_positions=8)
    save_model(folder / "classifier", num_hidden_layers=1, score=True)
    word_tokenizer(range(VOCAB)[::-1]).save_pretrained(save_model(folder / "foreign", num_hidden_layers=1))
    (save_model(folder / "weightless", num_hidden_layers=1) / "model.safetensors").unlink()
    (folder / "empty").mkdir()
    save_eagle(folder / "eagle")
    save_eagle(folder / "narrow", target_hidden_size=16)
    save_eagle(folder / "deep", eagle_aux_hidden_state_layer_ids=None)
    save_eagle(folder / "unmapped", without=["d2t"])
    save_eagle(folder / "misdescribed", intermediate_size=64)
    save_eagle(folder / "dflash", as_speculators=True, speculators_model_type="dflash")
    return folder


@pytest.fixture
def launch(assets, tmp_path, monkeypatch):
    """Prepares a run with an interpreter that only answers the probe. Records whose weights are fetched."""
    python = tmp_path / "python"
    python.write_text(f"#!/bin/sh\necho {VERSION} cpu True\n")
    python.chmod(0o755)

    def local_folder(key, name, patterns):
        if "*.safetensors" in patterns:
            launch.fetched.add(key)
        return hub.local_folder(key, name, patterns)

    def launch(*settings, **options):
        overrides = [*tiny(assets, "grpo"), "algorithm.kl_coef=0", f"generation.python={python}", *settings]
        return Experiment.load(prepare(tmp_path / "run", overrides, **options))

    launch.fetched = set()
    monkeypatch.delenv(PYTHON_VARIABLE, raising=False)
    for module in (fetch, drafter):
        monkeypatch.setattr(module, "local_folder", local_folder)
    return launch


@pytest.mark.parametrize(
    "settings, message",
    [
        ("generation.drafter=ngram generation.engine=builtin", "only vLLM has generation.drafter"),
        ("generation.cache_dtype=fp8 generation.python=null", "cache_dtype, and vLLM is not"),
        ("generation.quantization=fp8", "need dtype=bfloat16"),
        ("generation.quantization=fp8_per_block dtype=bfloat16", "a multiple of 128 columns"),
        ("generation.drafter=@/wide", "vocab_size is 128, and vLLM needs the actor's 67"),
        ("generation.drafter=@/windowed", "sliding window differs"),
        ("generation.drafter=@/classifier", "neither a language model nor"),
        ("generation.drafter=@/empty", "has no config.json"),
        ("generation.drafter=@/absent", "is not a folder"),
        ("generation.drafter=@/narrow", "hidden states of size 16, and the actor's have 32"),
        ("generation.drafter=@/deep", r"layers \[2, 2, 2\]"),
        ("generation.drafter=@/dflash", "only EAGLE-3"),
        ("generation.drafter=@/small plan.tp=2", "for the drafter, tp=2 does not divide"),
        ("generation.drafter=@/experts", "neither experts nor a delta net"),
        ("actor.path=@/delta generation.drafter=ngram", "drafts are not supported for a model with a delta"),
        ("actor.path=@/delta generation.engine=builtin", "only vLLM generates with the delta net"),
        ("actor.path=@/delta generation.python=null", "delta net of .*, and vLLM is not installed"),
        ("actor.path=@/delta rollout.round_tokens=4 rollout.keep_cache=true", "cannot keep a delta net's"),
        ("actor.path=@/no_attention", "0 layers with attention and 2 with a delta net"),
    ],
)
def test_what_needs_vllm_is_refused_before_any_weights_are_fetched(settings, message, launch, drafters):
    with pytest.raises(UserError, match=message):
        launch(*settings.replace("@", str(drafters)).split())
    assert not launch.fetched


@pytest.mark.parametrize(
    "name, message",
    [
        ("foreign", "its tokenizer has only 1%"),
        ("weightless", "has no model.safetensors"),
        ("learned", "past the model's 8 positions"),
        ("unmapped", "lack d2t"),
        ("misdescribed", "gate_proj.weight has the shape"),
    ],
)
def test_a_drafter_with_unfit_files_is_refused_at_launch(name, message, launch, drafters):
    with pytest.raises(UserError, match=f"generation.drafter={drafters / name}: .*{message}"):
        launch(f"generation.drafter={drafters / name}")


def test_a_drafter_makes_auto_mean_vllm_and_is_stored_with_its_sizes(launch, drafters):
    experiment = launch(f"generation.drafter={os.path.relpath(drafters / 'eagle')}")
    stored = experiment.inputs.drafter
    tensors = torch.load(drafters / "eagle/pytorch_model.bin")
    assert experiment.config.generation.engine == "vllm"
    assert Path(stored.folder).is_absolute()
    assert (stored.method, stored.layers, stored.cache_width) == ("eagle3", 1, 2 * 2 * 8)
    assert stored.parameters == sum(tensor.numel() for name, tensor in tensors.items() if name != "t2d")


def test_a_plan_file_with_a_tp_that_the_drafter_lacks_is_refused(launch, drafters):
    calls = {"actor_generate": call(tp=2), "reward_infer": call(), "actor_train": call()}
    with pytest.raises(UserError, match="actor_generate: for the drafter, tp=2"):
        launch(f"generation.drafter={drafters / 'small'}", calls=calls, ranks=2)


def test_planning_takes_a_drafter_s_config_alone_and_only_its_tp_values():
    config = {"model_type": "qwen2", "vocab_size": 152064, "hidden_size": 896, "intermediate_size": 4864}
    config |= {"num_hidden_layers": 24, "num_attention_heads": 14, "num_key_value_heads": 2}
    write_atomically(Path("drafter/config.json"), json.dumps(config | {"tie_word_embeddings": True}))
    experiment = experiment_of(
        *ON_GPUS, "generation.drafter=drafter", "generation.quantization=fp8_per_block"
    )
    assert experiment.inputs.drafter.parameters == 494_032_768 + 128 * 896  # Qwen2.5-0.5B, with more rows
    assert [split.tp for split in splits_of(experiment.workload, "actor_generate")] == [1, 2]
    assert max(split.tp for split in splits_of(experiment.workload, "actor_train")) == 4


def test_a_delta_net_makes_auto_mean_vllm_on_any_device_and_in_a_plan(launch, drafters):
    assert launch(f"actor.path={drafters / 'delta'}").config.generation.engine == "vllm"
    hybrid = [*ON_GPUS, "model@actor=qwen3_5_9b"]
    assert experiment_of(*hybrid).workload.uses_vllm("actor_generate")
    with pytest.raises(UserError, match="delta net do not take float32$"):
        experiment_of(*hybrid, "dtype=float32")
    with pytest.raises(UserError, match="prices drafts"):
        experiment_of(*hybrid, "plan.accepted_tokens=2")


@pytest.mark.parametrize(
    "name, changes, problem",
    [
        ("qwen3_moe", {"attention_bias": True}, "would leave out attention_bias"),
        ("qwen3_moe", {"mlp_only_layers": [0, 1, 2]}, "needs a layer with experts"),
        ("granitemoe", {"head_dim": 64}, "no head_dim but"),
        ("glm4_moe", {"tie_word_embeddings": True}, "does not tie"),
        ("glm4_moe", {"n_shared_experts": 0}, "needs a shared expert"),
    ],
)
def test_what_vllm_would_compute_otherwise_is_refused(name, changes, problem):
    family, settings = EXPERT_CONFIGS[name]
    shape = shape_from_config({"model_type": family} | settings | changes)
    assert problem in model_problem(shape, "cpu", "float32", 1)


def test_olmo_takes_no_tp_over_its_kv_heads_in_vllm():
    family, settings = CONFIGS["olmo3"]
    shape = shape_from_config({"model_type": family} | settings | {"num_key_value_heads": 1})
    assert "no tp over the 1 KV heads" in split_problem(shape, 2, None, None)


def test_a_gpu_without_fp8_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A100")
    with pytest.raises(UserError, match=r"A100 has compute capability 8\.0, and FP8 needs 8\.9"):
        check_fp8_runs_on(torch.device("cuda"))
