"""LoRA trains as PEFT does, and its files are PEFT's."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from real_hpc.core.errors import UserError
from real_hpc.core.files import read_json, write_json
from real_hpc.experiment import Experiment
from real_hpc.launchers.resume import prepare_resume
from real_hpc.parallel.layout import Layout
from real_hpc.parallel.placement import count_elements
from real_hpc.parallel.reallocation import parameter_routes
from tests.support.models import load_reference, save_adapter, save_model, word_tokenizer
from tests.support.plain import Plain
from tests.support.planning import experiment_of
from tests.support.runs import (
    assert_same_run,
    call,
    finish,
    in_process,
    metrics_of,
    prepare,
    run,
    tiny,
    tokens_of,
    write_plan,
)

IDS = torch.tensor([[5, 9, 33, 60, 4, 17]])
GRPO = ["algorithm.group_size=3", "algorithm.kl_coef=0.1"]
LAYOUTS = {
    "dp and tp": {
        "actor_generate": call(pp=2),
        "reference_infer": call(tp=4),
        "actor_train": call(dp=2, tp=2),
    },
    "tp and pp": {
        "actor_generate": call(2, tp=2),
        "reference_infer": call(dp=3, offload=True),
        "actor_train": call(tp=2, pp=2, micro_batches=2, recompute=True, offload=True),
    },
    "ZeRO-3": {
        "actor_generate": call(),
        "reference_infer": call(cp=2, zero3=True),
        "actor_train": call(dp=2, zero3=True, micro_batches=2, offload=True),
    },
}


def plain_with_peft(assets, folder, adapter):
    plain = Plain(assets, folder.read_config())
    if folder.read_config().lora.reference == "start":
        plain.reference = peft.PeftModel.from_pretrained(plain.reference, adapter)
    plain.actor = plain.trained = peft.PeftModel.from_pretrained(plain.actor, adapter, is_trainable=True)
    return plain.run()


def assert_matches_peft(folder, plain):
    assert tokens_of(folder) == plain.tokens
    torch.testing.assert_close(metrics_of(folder, "loss"), plain.losses, atol=2e-5, rtol=1e-4)
    ours = load_file(folder.adapter / "adapter_model.safetensors")
    torch.testing.assert_close(ours, peft.get_peft_model_state_dict(plain.actor), atol=2e-5, rtol=1e-4)


@torch.no_grad()
def assert_adapter_gives_the_merged_logits(base, adapter, merged, score=False):
    start = load_reference(base, score=score)(IDS).logits
    adapted = peft.PeftModel.from_pretrained(load_reference(base, score=score), adapter)(IDS).logits
    torch.testing.assert_close(load_reference(merged, score=score)(IDS).logits, adapted, atol=2e-5, rtol=1e-4)
    assert (adapted - start).abs().max() > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(("layouts", "reference"), list(zip(LAYOUTS, ("start", "base", "base"))))
def test_grpo_matches_peft(layouts, reference, assets, tmp_path, device):
    adapter = save_adapter(tmp_path / "start", assets / "actor")
    overrides = [*tiny(assets, "grpo"), *GRPO, f"lora.path={adapter}", "iterations=2"]
    overrides += ["lora.reference=base"] if reference == "base" else []
    calls = LAYOUTS[layouts] | {"reward_infer": call(1)}
    folder = run(tmp_path / "run", overrides, calls=calls, ranks=4, device=device)
    assert_matches_peft(folder, plain_with_peft(assets, folder, adapter))
    assert_adapter_gives_the_merged_logits(assets / "actor", folder.adapter, folder.model)
    assert ("reference" in Experiment.load(folder).models) == (reference == "start")
    assert (abs(metrics_of(folder, "kl")[0]) < 1e-4) == (reference == "start")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("algorithm", "family", "targets"),
    [("dpo", "llama2", ["q_proj", "v_proj", "up_proj"]), ("sft", "gpt2", "all-linear")],
)
def test_other_algorithms_families_and_targets_match_peft(algorithm, family, targets, assets, tmp_path):
    base = save_model(tmp_path / "base", family)
    adapter = save_adapter(tmp_path / "start", base, targets, use_rslora=True)
    folder = run(tmp_path / "run", [*tiny(assets, algorithm), f"actor.path={adapter}", "plan.tp=2"], ranks=2)
    assert_matches_peft(folder, plain_with_peft(assets, folder, adapter))
    assert_adapter_gives_the_merged_logits(base, folder.adapter, folder.model)


@pytest.mark.slow
def test_ppo_resumes_on_another_layout_from_checkpoints_of_adapters_alone(assets, tmp_path):
    overrides = [*tiny(assets), "lora.rank=2", "optimizer.lr=0.01"]
    unbroken = run(tmp_path / "unbroken", overrides)
    folder = run(tmp_path / "run", [*overrides, "iterations=1", "plan.tp=2", "plan.pp=2"], ranks=4)
    calls = dict.fromkeys(read_json(folder.plan)["calls"], call(dp=2)) | {"actor_train": call(dp=4)}
    prepare_resume([folder], ["iterations=3", f"plan.file={write_plan(tmp_path / 'plan.json', calls)}"])
    assert_same_run(finish(folder), unbroken)
    assert metrics_of(folder, "kl")[0] == pytest.approx(0, abs=1e-4) and metrics_of(folder, "kl")[2] != 0
    names = [
        name for path in folder.saved_checkpoints()[-1].glob("*.safetensors") for name in load_file(path)
    ]
    assert names and all("lora_" in name or "score" in name for name in names)

    in_process("export", folder.path, "--model", "critic", "--to", tmp_path / "critic")
    assert_adapter_gives_the_merged_logits(
        assets / "critic", tmp_path / "critic/adapter", tmp_path / "critic", score=True
    )


@pytest.mark.slow
def test_a_reward_model_trains_its_head_too(assets, tmp_path):
    folder = run(tmp_path / "run", [*tiny(assets, "reward_model"), "lora.rank=2"], ranks=2)
    assert_adapter_gives_the_merged_logits(assets / "critic", folder.adapter, folder.model, score=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "job",
    [
        "model@actor=qwen2_5_7b cluster=dgx_a100 cluster.devices_per_node=1 cluster.device_memory_gb=40",
        "model@actor=llama3_70b cluster=dgx_h100",
    ],
)
def test_large_models_fit_with_lora_only(job, tmp_path):
    shared = "algorithm=grpo algorithm.kl_coef=0.01 reward.function=gsm8k context_length=8192 cluster.nodes=1"
    arguments = [
        "plan",
        *job.split(),
        *shared.split(),
        "plan.seconds=2",
        f"profile.cache_dir={tmp_path}/cache",
    ]
    with pytest.raises(UserError, match="fit"):
        in_process(*arguments)
    in_process(*arguments, "lora.rank=32", "run_dir=plan")
    estimate = read_json(tmp_path / "plan/plan.json")["estimate"]
    assert estimate["peak_memory_bytes"] <= estimate["memory_limit_bytes"]


@pytest.mark.parametrize(("model", "tp"), [("qwen2_5_7b", 1), ("qwen2_5_7b", 4), ("llama3_70b", 4)])
def test_a_replica_gets_under_2_percent_of_the_model_after_an_update(model, tp):
    job = f"algorithm=grpo model@actor={model} reward.function=gsm8k lora.rank=32 cluster=dgx_h100"
    workload = experiment_of(*job.split()).workload
    shape = workload.models["actor"]
    routes = parameter_routes(
        shape, Layout(0, 2, 2, 2), Layout(8, 1, tp, 1), 8, workload.keeps_copies("actor")
    )
    moved = sum(len(piece.elements) for pieces in routes.values() for piece in pieces)
    assert 0 < moved < 0.02 * count_elements(shape.stage_parameters())


def test_an_adapter_brings_its_own_template_and_stop_tokens(assets, tmp_path):
    adapter, tokenizer = save_adapter(tmp_path / "start", assets / "actor"), word_tokenizer()
    tokenizer.chat_template = "w9 {{ messages[0].content }}"
    tokenizer.save_pretrained(adapter)
    (adapter / "generation_config.json").write_text('{"eos_token_id": [2, 7]}')
    folder = prepare(
        tmp_path / "run", [*tiny(assets), "model@actor=tiny", f"actor.path={adapter}", "data.chat=true"]
    )
    assert Experiment.load(folder).inputs.stop_tokens == [2, 7] and "w9 " in folder.data_preview.read_text()
    assert (folder.export_files / "chat_template.jinja").read_text() == tokenizer.chat_template


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("lora.alpha=8", "need lora.rank"),
        ("lora.rank=2 lora.targets=[qproj]", "Did you mean q_proj"),
        ("lora.path=start lora.rank=8", "differs from the adapter's 4"),
        ("lora.path=dora", "use_dora=True is not supported"),
        ("lora.path=other", "not a plain LoRA of every layer of this model"),
    ],
)
def test_a_mistake_is_refused(settings, message, assets, tmp_path):
    save_adapter(tmp_path / "start", assets / "actor")
    save_adapter(tmp_path / "dora", assets / "actor", use_dora=True)
    save_adapter(tmp_path / "other", save_model(tmp_path / "base", "qwen3"))
    with pytest.raises(UserError, match=message):
        prepare(tmp_path / "run", [*tiny(assets, "sft"), *settings.split()])


@pytest.mark.slow
def test_a_bfloat16_export_keeps_the_whole_update(assets, tmp_path):
    base = tmp_path / "base"
    load_reference(assets / "actor").bfloat16().save_pretrained(base)
    word_tokenizer().save_pretrained(base)
    settings = f"actor.path={base} lora.rank=4 dtype=bfloat16 optimizer.lr=1e-5 optimizer.eps=1e-8"
    folder = run(tmp_path / "run", [*tiny(assets, "sft"), *settings.split()])
    start = load_reference(base)(IDS).logits
    policy = peft.PeftModel.from_pretrained(load_reference(base), folder.adapter)(IDS).logits
    exported = transformers.AutoModelForCausalLM.from_pretrained(folder.model)(IDS).logits
    assert (exported - policy).norm() < 0.01 * (policy - start).norm()


def test_an_adapter_that_cannot_learn_or_is_of_an_unknown_kind_is_refused(assets, tmp_path):
    adapter = save_adapter(tmp_path / "start", assets / "actor")
    overrides = [*tiny(assets, "sft"), f"lora.path={adapter}"]
    stored = read_json(adapter / "adapter_config.json")
    for key, value in (("lora_alpha", 0), ("r", 0), ("init_lora_weights", "astra"), ("use_new_trick", True)):
        write_json(adapter / "adapter_config.json", stored | {key: value})
        with pytest.raises(UserError, match=f": {key}"):
            prepare(tmp_path / "run", overrides)
    write_json(adapter / "adapter_config.json", stored)
    weights = adapter / "adapter_model.safetensors"
    save_file({name: torch.zeros_like(tensor) for name, tensor in load_file(weights).items()}, weights)
    with pytest.raises(UserError, match="can never learn"):
        prepare(tmp_path / "run", overrides)


def test_what_an_adapter_does_not_carry_is_named(assets, tmp_path, capsys):
    adapter = save_adapter(tmp_path / "start", assets / "actor")
    overrides = [*tiny(assets, "sft"), f"lora.path={adapter}"]
    prepare(tmp_path / "same", overrides)
    assert "adapter" not in capsys.readouterr().err
    sibling = save_model(tmp_path / "sibling")
    prepare(tmp_path / "other", [*overrides, f"actor.path={sibling}", "actor.config.rope_theta=1e6"])
    warnings = capsys.readouterr().err
    assert f"trained on {assets}/actor" in warnings and "cannot hold actor.config" in warnings
