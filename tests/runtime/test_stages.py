"""A `resume` with new settings goes on as plain torch would, from the same optimizer state and row."""

import shutil

import pytest

from real_hpc.core.errors import UserError
from real_hpc.core.files import append_lines, read_json, read_lines
from real_hpc.data.tokenizer_loading import load_tokenizer
from real_hpc.experiment import Experiment
from real_hpc.launchers.resume import prepare_resume
from real_hpc.report.html import write_reports
from tests.support.models import load_reference, save_model, word_tokenizer
from tests.support.plain import Plain, assert_matches_plain
from tests.support.runs import finish, in_process, metrics_of, prepare, run, tiny, tokens_of


@pytest.mark.slow
def test_a_stage_with_new_lengths_batch_reward_and_coefficients(assets, tmp_path, capsys):
    first = ["iterations=2", "algorithm.group_size=2", "algorithm.kl_coef=0", "generation.max_new_tokens=4"]
    folder = run(tmp_path / "run", [*tiny(assets, "grpo"), *first])
    plain = Plain(assets, folder.read_config()).run()

    reward = save_model(tmp_path / "reward", "llama2", score=True, seed=7)
    changes = f"""iterations=4 context_length=38 batch_size=3 reward.path={reward} algorithm.kl_coef=0.2
        algorithm.group_size=3 algorithm.minibatches=1 algorithm.clip=0.1"""
    prepare_resume([folder], [*changes.split(), "batch_size=7"])
    prepare_resume([folder], ["batch_size=3"])  # a correction, before any work
    finish(folder)
    plain.config = config = folder.read_config()
    plain.settings, plain.kl_coef, plain.reward = config.algorithm, 0.2, load_reference(reward, score=True)
    for plain.iteration, plain.positions in ((3, range(10, 13)), (4, range(13, 16))):
        plain.grpo([plain.rows[position % 8] for position in plain.positions])
    assert_matches_plain(folder, plain)
    assert config.generation.max_new_tokens == 10 and "reference_infer" in read_json(folder.plan)["calls"]

    [stage] = Experiment.load(folder).inputs.periods
    assert stage.changes["batch_size"] == [5, 3] and stage.updates == 4
    capsys.readouterr()
    in_process("status", folder.path)
    for text in (capsys.readouterr().out, write_reports(folder.path).read_text()):
        assert "after iteration 2: " in text and "generation.max_new_tokens from 4 to 10" in text


@pytest.mark.slow
def test_a_new_coefficient_replaces_the_adapted_one_and_keeps_the_plan(assets, tmp_path):
    folder = run(
        tmp_path / "run", [*tiny(assets), "iterations=1", "algorithm.kl_target=1", "algorithm.kl_horizon=5"]
    )
    (tmp_path / "one.py").write_text("def one(completions): return [1] * len(completions)")
    prepare_resume([folder], ["iterations=3", "algorithm.kl_coef=0.5", "reward.function=one.py:one"])
    assert not list(folder.inputs.glob("earlier-plan-*"))
    assert metrics_of(finish(folder), "kl_coef")[1:] == pytest.approx([0.5, 0.4])
    assert [line.get("reward/one") for line in read_lines(folder.metrics)] == [None, 1, 1]


@pytest.mark.slow
def test_a_stage_starts_at_the_checkpoint_that_was_loaded(assets, tmp_path):
    settings = ["iterations=2", "checkpoint.every=1", "generation.max_new_tokens=2", "algorithm.group_size=2"]
    folder = run(tmp_path / "run", [*tiny(assets, "grpo"), *settings])
    (folder.saved_checkpoints()[-1] / "actor-00000.safetensors").write_bytes(b"")
    prepare_resume([folder], ["iterations=3", "batch_size=2", "algorithm.minibatches=1"])
    rows = Plain(assets, folder.read_config()).rows
    trained = [prompt for _, prompt, _ in tokens_of(finish(folder))[::2]]
    assert trained == [rows[position % 8]["prompt"] for position in range(5 + 2 + 2)]
    [stage] = Experiment.load(folder).inputs.periods
    assert (stage.iteration, stage.rows_taken, stage.updates) == (1, 5, 2)


@pytest.mark.slow
def test_a_pass_that_ended_in_a_short_batch_goes_on_with_the_next_row(assets, tmp_path):
    settings = ["iterations=null", "epochs=1", "generation.max_new_tokens=2", "algorithm.group_size=1"]
    folder = run(tmp_path / "run", [*tiny(assets, "generate"), *settings])
    first_pass = [prompt for _, prompt, _ in tokens_of(folder)]
    assert len(first_pass) == 8
    prepare_resume([folder], ["epochs=2"])
    assert [prompt for _, prompt, _ in tokens_of(finish(folder))] == first_pass * 2
    append_lines(tmp_path / "other.jsonl", [{"prompt": " w5"}] * 20)
    prepare_resume([folder], ["data.path=other.jsonl"])
    [taken_back] = prepare_resume([folder], [f"data.path={assets}/prompts.jsonl", "epochs=3"])
    assert taken_back.batch_positions(folder.saved_iteration() + 1).start == 16


@pytest.mark.parametrize(
    ("algorithm", "change", "message"),
    [
        ("ppo", "max_prompt_length=3", "prompts of 7 tokens"),
        ("ppo", "generation.max_new_tokens=40", "do not fit in context_length=32"),
        ("ppo", "context_length=400", "has 128 positions"),
        ("ppo", "reward.path=null", "name a reward"),
        ("ppo", "algorithm.name=grpo", "cannot change"),
        ("ppo", "lora.rank=2", "cannot change"),
        ("sft", "context_length=20", "cannot shrink"),
        ("reward_model", "reward.path=.", "cannot be replaced"),
    ],
)
def test_a_refused_stage_changes_nothing(algorithm, change, message, assets, tmp_path):
    folder = prepare(tmp_path / "run", tiny(assets, algorithm))
    before = folder.config.read_text(), folder.manifest.read_text()
    with pytest.raises(UserError, match=message):
        prepare_resume([folder], [change])
    assert (folder.config.read_text(), folder.manifest.read_text()) == before


def test_lengths_follow_the_new_context(assets, tmp_path):
    folder = prepare(tmp_path / "run", tiny(assets))
    line = {"iteration": 1, "seconds": 1, "response_length": 8, "longest_response": 10, "truncated": 0.5}
    append_lines(folder.metrics, [line])
    for change, limit, mean in (
        ("context_length=26", 10, 10),  # it still fits, and nothing is planned again
        ("context_length=46", 30, 18),
        ("lengths.mean_response=12", 30, 12),
        ("context_length=21", 5, 5),
    ):
        [experiment] = prepare_resume([folder], [change])
        lengths = experiment.workload.lengths
        assert (lengths.max_response, lengths.mean_response) == (limit, mean)


def test_undoing_a_change_of_reward_model_restores_its_tokenizer(assets, tmp_path):
    for name, order in (("first", [*range(66, -1, -1)]), ("second", [*range(1, 67), 0])):
        word_tokenizer(order).save_pretrained(save_model(tmp_path / name, score=True))
    folder = prepare(tmp_path / "run", [*tiny(assets), "reward.path=first"])
    for name, token in (("second", 5), ("first", 62)):
        prepare_resume([folder], [f"reward.path={name}"])
        assert load_tokenizer(str(folder.tokenizer("reward"))).encode("w4") == [token]
    assert not Experiment.load(folder).inputs.periods


def test_new_chats_add_their_stop_token_and_keep_the_export_s_tokenizer(assets, tmp_path):
    base = shutil.copytree(assets / "actor", tmp_path / "base")
    tokenizer = word_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["w20"]})
    template = "{% for m in messages %}{{ m.content }}w20{% endfor %}"
    tokenizer.chat_template = template
    tokenizer.save_pretrained(base)
    folder = prepare(tmp_path / "run", [*tiny(assets, "sft"), f"actor.path={base}"])
    (base / "chat_template.jinja").write_text("another")
    chat = [{"role": "user", "content": " w5"}, {"role": "assistant", "content": " w6"}]
    append_lines(tmp_path / "chats.jsonl", [{"messages": chat}] * 8)
    prepare_resume([folder], ["data.path=chats.jsonl"])
    stop_tokens = read_json(folder.export_files / "generation_config.json")["eos_token_id"]
    assert tokenizer.convert_tokens_to_ids("w20") in stop_tokens
    assert (folder.export_files / "chat_template.jinja").read_text() == template
