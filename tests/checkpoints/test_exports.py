"""`real-hpc export`, periodic exports and the best model."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from real_hpc.checkpoints.export_schedule import skips_an_export
from real_hpc.core.errors import UserError
from real_hpc.core.files import read_json, read_lines
from real_hpc.experiment import Experiment
from real_hpc.launchers.resume import prepare_resume
from tests.support.models import load_reference
from tests.support.plain import Plain
from tests.support.runs import finish, heal, in_process, logs_of, prepare, run, tiny, weights_of


def assert_holds(folder, model):
    expected = {name: value.data for name, value in model.named_parameters()}
    torch.testing.assert_close(load_file(folder / "model.safetensors"), expected, atol=2e-5, rtol=1e-4)


@pytest.mark.slow
def test_any_checkpoint_of_the_actor_or_the_critic_is_exported(assets, tmp_path):
    settings = ["checkpoint.every=1", "export.every=1", "plan.tp=2", "plan.pp=2"]
    folder = run(tmp_path / "run", [*tiny(assets), *settings], ranks=4)
    config = folder.read_config()
    config.iterations = 2
    plain = Plain(assets, config).run()
    in_process("export", folder.path, "--iteration", 2, "--to", "actor")
    in_process("export", folder.path, "--iteration", 2, "--model", "critic", "--to", "critic")
    assert_holds(tmp_path / "actor", plain.actor)
    assert_holds(folder.exports / "iteration-00000002", plain.actor)
    assert_holds(tmp_path / "critic", plain.critic)
    assert load_reference(tmp_path / "critic", score=True).config.num_labels == 1
    assert {path.name for path in (tmp_path / "actor").iterdir()} == {
        each.name for each in folder.model.iterdir()
    }
    assert sorted(path.name[-1] for path in folder.exports.iterdir()) == ["1", "2", "3"]

    for arguments, message in (
        ("--to actor", "is not empty"),
        ("--to new --iteration 1", "these have one: 2, 3"),
        ("--to new --model reward", "it trains actor, critic"),
    ):
        with pytest.raises(UserError, match=message):
            in_process("export", folder.path, *arguments.split())
    assert not (tmp_path / "new").exists()


@pytest.mark.slow
def test_the_best_model_outlives_its_checkpoint(assets, tmp_path):
    (tmp_path / "peak.py").write_text(
        "def f(completion_ids, trainer_state):\n"
        "    return [ids[0] / 100 - abs(trainer_state.global_step - 4) for ids in completion_ids]"
    )
    settings = f"""reward.path=null reward.function=peak.py:f data.eval_path={assets}/prompts.jsonl
        evaluation.every=1 export.keep_best=true checkpoint.keep=1 algorithm.group_size=2"""
    overrides = [*tiny(assets, "grpo"), *settings.split()]
    folder = run(tmp_path / "run", [*overrides, "iterations=5"])
    assert read_json(folder.best_export / "evaluation.json") == list(read_lines(folder.evaluations))[1]
    expected = weights_of(run(tmp_path / "short", [*overrides, "iterations=2"]))
    torch.testing.assert_close(load_file(folder.best_export / "model.safetensors"), expected, atol=0, rtol=0)
    assert [path.name for path in folder.saved_checkpoints()] == ["iteration-00000005"]


@pytest.mark.slow
def test_a_later_job_exports_what_is_due_and_skips_a_damaged_checkpoint(assets, tmp_path):
    held_out = [f"data.eval_path={assets}/pairs.jsonl", "evaluation.every=1"]
    folder = run(
        tmp_path / "run", [*tiny(assets, "dpo"), *held_out, "checkpoint.every=1", "checkpoint.keep=9"]
    )
    next(folder.saved_checkpoints()[0].glob("*.safetensors")).write_bytes(b"cut")
    prepare_resume(
        [folder], ["iterations=4", "export.every=1", "export.keep_best=true", "algorithm.beta=0.001"]
    )
    finish(folder)
    losses = [line["loss"] for line in read_lines(folder.evaluations)]
    assert losses[2] < losses[1] and losses[2] < losses[3]  # the last is on another scale
    expected = ["best", "best-00000003", *(f"iteration-0000000{number}" for number in (2, 3, 4))]
    assert sorted(path.name for path in folder.exports.iterdir()) == expected
    assert read_json(folder.best_export / "evaluation.json")["iteration"] == 4
    assert "iteration-00000001 is not exported" in logs_of(folder)


@pytest.mark.slow
def test_the_exports_of_an_abandoned_branch_are_set_aside(assets, tmp_path):
    settings = f"""data.eval_path={assets}/pairs.jsonl evaluation.every=1 export.keep_best=true export.every=1
        checkpoint.keep=9"""
    folder = run(tmp_path / "run", [*tiny(assets, "dpo"), *settings.split()])
    assert read_json(folder.best_export / "evaluation.json")["iteration"] == 3
    for later in folder.saved_checkpoints()[1:]:
        shutil.rmtree(later)
    assert not prepare_resume([folder], [])
    prepare_resume([folder], ["iterations=2", "optimizer.lr=1e-4"])
    assert not folder.model.exists()
    assert (folder.earlier_models / "1/model.safetensors").exists()
    finish(folder)
    aside = folder.exports / "abandoned-1"
    assert sorted(path.name for path in aside.iterdir()) == [
        "best",
        "iteration-00000002",
        "iteration-00000003",
    ]
    for export in (folder.best_export, folder.exports / "iteration-00000002"):
        torch.testing.assert_close(
            load_file(export / "model.safetensors"), weights_of(folder), atol=0, rtol=0
        )


@pytest.mark.slow
def test_a_run_that_is_ended_early_is_evaluated_under_its_last_settings(assets, tmp_path):
    settings = f"""data.eval_path={assets}/pairs.jsonl evaluation.every=2 export.keep_best=true iterations=4
        checkpoint.every=1 checkpoint.keep=9"""
    folder = run(tmp_path / "run", [*tiny(assets, "dpo"), *settings.split()])
    shutil.rmtree(folder.saved_checkpoints()[-1])  # as if the job had been killed before its last save
    shutil.rmtree(folder.model)
    folder.finished.unlink()
    prepare_resume([folder], ["iterations=3", "algorithm.beta=0.001"])
    finish(folder)
    earlier, last = read_lines(folder.evaluations)
    assert (earlier["iteration"], last["iteration"]) == (2, 3)
    assert earlier["loss"] < last["loss"]  # On one scale, the earlier model would stay the best.
    assert read_json(folder.best_export / "evaluation.json") == last
    assert read_json(folder.exports / "best-00000002/evaluation.json") == earlier
    prepare_resume([folder], ["iterations=4", "algorithm.beta=1e-6"])  # This replaces the stage at 3.
    finish(folder)
    extended = list(read_lines(folder.evaluations))[-1]
    assert last["loss"] < extended["loss"]
    assert read_json(folder.best_export / "evaluation.json") == extended
    assert read_json(folder.exports / "best-00000003/evaluation.json") == last


@pytest.mark.parametrize(
    ("settings", "first_to_skip"),
    [("export.every=3", 4), ("export.keep_best=true evaluation.every=2", 3), ("checkpoint.every=2", 7)],
)
def test_a_checkpoint_may_not_pass_an_unsaved_export(settings, first_to_skip, assets, tmp_path):
    overrides = [*tiny(assets, "sft"), f"data.eval_path={assets}/pairs.jsonl", "iterations=6"]
    experiment = Experiment.load(prepare(tmp_path / "run", overrides + settings.split()))
    skipping = [iteration for iteration in range(1, 7) if skips_an_export(experiment, iteration)]
    assert skipping == list(range(first_to_skip, 7))


@pytest.mark.slow
def test_a_run_is_not_done_while_an_export_fails(assets, tmp_path):
    folder = prepare(tmp_path / "run", [*tiny(assets, "sft"), "iterations=1", "export.every=1"])
    folder.exports.symlink_to(tmp_path / "unmounted/exports")
    assert not heal(folder)
    assert "an export failed" in read_json(folder.failure)["cause"]
    folder.exports.unlink()
    prepare_resume([folder], [])
    expected = weights_of(finish(folder))
    torch.testing.assert_close(load_file(folder.exports / "iteration-00000001/model.safetensors"), expected)
