"""`data.weights`, `data.retire_above` and new data choose rows by their rules, across any stop."""

import random
from collections import Counter, defaultdict
from datetime import datetime
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from real_hpc.core.config import DataConfig
from real_hpc.core.errors import UserError
from real_hpc.core.files import append_lines, read_lines
from real_hpc.core.manifest import DrawState, Manifest, read_manifest
from real_hpc.core.periods import Period
from real_hpc.core.stored import from_json, to_json
from real_hpc.core.trajectory import Group, Trajectory
from real_hpc.data.draws import Draws, apportion
from real_hpc.data.prepare import Limits, prepare
from real_hpc.data.store import RowStore
from real_hpc.data.summary import SourceFile, Summary
from real_hpc.experiment import Experiment
from real_hpc.launchers.preflight.data_choice import check_data_choice
from real_hpc.launchers.resume import prepare_resume
from real_hpc.metrics.totals import StepResult
from real_hpc.parallel.layout import Layout
from real_hpc.planning.plans.compiler import Part
from real_hpc.planning.plans.document import PlanDocument
from real_hpc.rollout.early_scoring import EarlyReceiver, EarlySender
from real_hpc.rollout.prompts import PromptChooser
from real_hpc.rollout.queue import RolloutQueue
from tests.support.models import word_tokenizer
from tests.support.plain import Plain, assert_matches_plain
from tests.support.ranks import Execution
from tests.support.runs import assert_same_run, call, finish, logs_of, metrics_of, run, stopped_copy, tiny
from tests.support.runs import prepare as prepare_run


def test_every_batch_is_within_one_row_of_each_share_and_the_totals_never_drift():
    chance = random.Random(0)
    for _ in range(150):
        weights = [chance.choice([0, 0.01, 0.3, 1, 2, 7, 50]) for _ in range(chance.randint(1, 8))] + [0.1]
        size = chance.choice([1, 2, 5, 16, 100])
        total = sum(Fraction(str(weight)) for weight in weights)
        shares = [float(size * Fraction(str(weight)) / total) for weight in weights]
        owed = [0.0] * len(weights)
        totals = [0] * len(weights)
        for batches in range(1, 60):
            counts = apportion(size, weights, owed)
            totals = [sum(pair) for pair in zip(totals, counts)]
            assert sum(counts) == size
            assert all(abs(count - share) < 1 for count, share in zip(counts, shares))
            assert all(abs(count - batches * share) < 2 for count, share in zip(totals, shares))
    owed = [0.0] * 3
    batches = [apportion(4, [0.5, 0.3, 0.2], owed) for _ in range(100)]
    assert [sum(counts) for counts in zip(*batches)] == [200, 120, 80]


def write_sources(**sizes):
    """Each row has its own prompt. Returns the files' names."""
    numbers = iter(range(sum(sizes.values())))
    for name, size in sizes.items():
        rows = [{"prompt": f" w{3 + n // 8} w{3 + n % 8}", "id": n} for _, n in zip(range(size), numbers)]
        append_lines(Path(f"{name}.jsonl"), rows)
    return [f"{name}.jsonl" for name in sizes]


@pytest.fixture
def store():
    files = write_sources(small=3, middle=7, large=20)
    prepare(files, "train", DataConfig(), "prompt", word_tokenizer(), Limits(9, 9, 99), Path("rows.arrow"))
    return RowStore(Path("rows.arrow"), 1)


def restored(store, weights, state):
    return Draws(store, weights, 0, from_json(DrawState, to_json(state), Path("manifest.json")))


def test_a_source_repeats_no_row_before_its_pass_ends_whenever_the_weights_change(store):
    state = DrawState([0])
    positions = []
    for weights in [None] * 2 + [[5, 1, 1]] * 9 + [[0, 1, 3]] * 9 + [None] * 9:
        draws = restored(store, weights, state)
        positions += draws.take(range(len(positions), len(positions) + 4))
        state = draws.state
    assert positions[:8] == list(range(8)) and positions == sorted(set(positions))
    by_file = defaultdict(list)
    for row in store.take(positions):
        by_file[row.file].append(row.place_in_data)
    for file, rows in enumerate(store.rows_by_file(3)):
        taken = by_file[file]
        passes = [taken[start : start + len(rows)] for start in range(0, len(taken), len(rows))]
        assert len(passes) > 1 and all(len(set(each)) == len(each) for each in passes)


def test_retired_rows_stay_out_and_a_retired_source_leaves_its_share_to_the_others(store):
    draws = Draws(store, [2, 1, 1], 0, DrawState([0]))
    retired = {0, 1, 2, 4, 11, 29}
    for position in range(30):
        if store.index_of(position) in retired:
            draws.retire(position)
    rows = store.take(restored(store, [2, 1, 1], draws.state).take(range(36)))
    counts = Counter(row.place_in_data for row in rows)
    assert counts == {at: 3 if at < 10 else 1 for at in range(30) if at not in retired}
    without_weights = store.take(
        restored(store, None, restored(store, [2, 1, 1], draws.state).state).take(range(24))
    )
    assert sorted(row.place_in_data for row in without_weights) == sorted(set(range(30)) - retired)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weights": [1]}, "1 entries for 2"),
        ({"weights": [1, -1]}, "at least 0"),
        ({"weights": [0, 0]}, "not all 0"),
        ({"weights": [1, float("nan")]}, "finite"),
        ({"retire_above": 1}, "no pass rate is above"),
    ],
)
def test_a_choice_that_means_nothing_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        check_data_choice(DataConfig(["a.jsonl", "b.jsonl"], **settings))


@pytest.mark.parametrize(
    ("files", "names"),
    [
        (["/d/math.jsonl.gz", "/d/code.v2.csv"], ["math", "code.v2"]),
        (["/d/gsm8k/train.parquet", "/d/math/train.parquet"], ["gsm8k/train", "math/train"]),
        (["/d/a.json", "/d/a.csv"], ["a.json", "a.csv"]),
    ],
)
def test_a_file_names_its_source_unless_a_column_does(files, names, store):
    summary = Summary(files[0], more_files=[SourceFile(files[1])])
    row = next(iter(store))
    assert [summary.data_source(row._replace(file=file)) for file in range(2)] == names
    assert summary.data_source(row._replace(cells={"Data Source": "own"})) == "own"


# Every third row is solved.
SOLVES = "def f(completion_ids, id): return [1 if id[0] % 3 == 0 else ids[0] / 99 for ids in completion_ids]"


def mixed(assets, *more):
    Path("solves.py").write_text(SOLVES)
    settings = f"""data.path=[{",".join(write_sources(easy=4, hard=9))}] data.shuffle=true reward.path=null
        reward.function=solves.py:f reward.workers=1 algorithm.group_size=2 algorithm.kl_coef=0
        algorithm.minibatches=1 generation.max_new_tokens=3 batch_size=4
        checkpoint.every=1 checkpoint.keep=9 reward.trial=false"""
    return [*tiny(assets, "grpo"), *settings.split(), *more]


class PlayedWorkers:
    """An easy row's group ends in its first round, and a hard row's in one of its first three."""

    def __init__(self, store):
        self.store = store
        self.rounds = Counter()
        self.batches = []
        self.scored_in = {}
        receiver = EarlyReceiver(
            lambda group, _, iteration: self.scored_in.update({group.position: iteration})
        )
        post = SimpleNamespace(send=lambda rank, message: receiver.receive(message), flush=lambda: None)
        self.sender = EarlySender("sample", True, True, Layout(), post)

    def send(self, current, steps):
        if current.part == Part.TRAINING:
            self.batches.append(current.positions)
        elif current.part == Part.SAMPLING:
            self.rounds.update(current.positions)
            rows = zip(current.positions, self.store.take(current.positions))
            self.finished = [at for at, row in rows if self.rounds[at] > row.file * (row.number % 3)]
            parts = [Group("sample", at, np.zeros(1, np.int32), [Trajectory()]) for at in self.finished]
            for part in parts:
                self.sender.send(current, part, 1)
            self.sender.end_round(current, self.finished, parts)
        return list(range(len(steps)))

    def wait_for(self, number):
        return StepResult(finished=self.finished)


def test_a_batch_holds_its_shares_although_one_source_takes_more_rounds(assets, tmp_path):
    settings = "data.weights=[1,2] iterations=12 rollout.round_tokens=1 rollout.staleness=1"
    experiment = Experiment.load(prepare_run(tmp_path / "run", mixed(assets, *settings.split())))
    plan = PlanDocument.read(experiment.folder.plan).plan
    store = RowStore(experiment.rows_file("train"), experiment.config.seed)

    def played(restarts):
        workers = PlayedWorkers(store)
        manifest = Manifest()
        for iteration in range(1, 13):
            if restarts or iteration == 1:
                queue = RolloutQueue(experiment, plan, manifest, workers.send, workers.wait_for)
            result = queue.send_iteration(iteration)
            assert result.metrics["queued_groups"] < (1 + 3 + 2) * 4
            saved = Manifest(iteration, result.rows_taken, queue=result.state, draws=result.draws)
            manifest = from_json(Manifest, to_json(saved), Path("manifest.json"))
        return workers

    workers = played(restarts=False)
    easy = [sum(row.file == 0 for row in store.take(batch)) for batch in workers.batches]
    assert set(easy) == {1, 2} and sum(easy) == 16
    trained_in = {at: iteration for iteration, batch in enumerate(workers.batches, 1) for at in batch}
    assert len(trained_in) == 12 * 4 and workers.scored_in == trained_in
    assert played(restarts=True).batches == workers.batches


def test_a_plan_takes_the_mean_lengths_of_the_mix():
    append_lines(Path("short.jsonl"), [{"prompt": " w3", "completion": " w4"}] * 9)
    append_lines(Path("long.jsonl"), [{"prompt": " w3" * 9, "completion": " w4" * 5}])
    files = ["short.jsonl", "long.jsonl"]
    limits = Limits(20, 20, 99)
    summary = prepare(
        files, "train", DataConfig(), "completion", word_tokenizer(), limits, Path("rows.arrow")
    )
    # A completion gains the end token.
    assert summary.mean_lengths(None) == pytest.approx((1.8, 2.4))
    assert summary.mean_lengths([1, 3]) == pytest.approx((7, 5))
    assert summary.mean_lengths([1, 0]) == pytest.approx((1, 2))


@pytest.mark.slow
@pytest.mark.parametrize("staleness", [0, 1])
def test_a_mixed_run_retires_solved_rows_and_draws_the_same_after_a_crash(staleness, assets, tmp_path):
    settings = "data.weights=[2,1]", "data.retire_above=0.9", "iterations=8", f"rollout.staleness={staleness}"
    calls = {"actor_generate": call(0), "reward_infer": call(0, dp=2), "actor_train": call(1)}
    folder = run(tmp_path / "run", mixed(assets, *settings), calls=calls, ranks=2)
    samples = list(read_lines(folder.samples))
    solved_in = {}
    for sample in samples:
        row = sample["row"]
        assert sample["prompt_ids"] == [3 + row // 8, 3 + row % 8]
        assert (sample["data_source"], sample["line"]) == (
            ("easy", row + 1) if row < 4 else ("hard", row - 3)
        )
        assert sample["scores"] == {"f": pytest.approx(sample["reward"])}
        if row % 3 == 0:
            assert sample["iteration"] <= solved_in.setdefault(row, sample["iteration"]) + staleness
    for line in read_lines(folder.metrics):
        batch = [each for each in samples if each["iteration"] == line["iteration"]]
        easy = [each["reward"] for each in batch if each["data_source"] == "easy"]
        assert line["data_source/easy/prompts"] == len(easy) / 2 in (2, 3)
        assert line["data_source/easy/reward"] == pytest.approx(sum(easy) / len(easy))
    assert sum(metrics_of(folder, "data_source/easy/prompts")[:6]) == 16
    assert metrics_of(folder, "retired_rows")[-1] == len(solved_in) == 5

    stopped = stopped_copy(folder, tmp_path / "stopped", 2)
    prepare_resume([stopped], ["plan=symmetric", "cluster.devices_per_node=1"])
    assert_same_run(finish(stopped), folder)


@pytest.mark.slow
def test_a_run_saves_and_ends_when_every_prompt_is_retired(assets, tmp_path):
    settings = "data.retire_above=0.5", "evaluation.pass_score=0", "iterations=9", "checkpoint.every=0"
    folder = prepare_run(tmp_path / "run", mixed(assets, *settings, "export.every=4"))
    assert Execution(folder).wait_as_srun() == 2 and "has retired them all" in logs_of(folder)
    assert folder.saved_iteration() == 4 and metrics_of(folder, "retired_rows") == [4, 8, 12, 13]
    assert (folder.exports / "iteration-00000004/config.json").exists()
    assert logs_of(folder).count("has left the data with 1 of its prompts, so a batch repeats") == 1

    def retired_after_resume(*overrides, **options):
        [experiment] = prepare_resume([folder], list(overrides), **options)
        return PromptChooser(experiment, read_manifest(folder.saved_checkpoints()[-1]), 13).metrics()

    assert retired_after_resume("evaluation.pass_score=2") == {"retired_rows": 0}
    assert retired_after_resume("evaluation.pass_score=0") == {"retired_rows": 13}
    Path("solves.py").write_text(SOLVES.replace("99", "100"))
    assert retired_after_resume(new_code=True) == {"retired_rows": 0}


def test_a_reward_for_the_format_alone_retires_no_prompt(assets, tmp_path, capsys):
    append_lines(Path("sums.jsonl"), [{"prompt": " w5", "answer": "7"}] * 8)
    Path("mine.py").write_text("def tidy(solution_str): return 1")
    settings = [*tiny(assets, "grpo"), "data.path=sums.jsonl", "reward.path=null", "reward.trial=false"]
    retiring = [*settings, "data.retire_above=0.9"]
    both = "reward.function=[gsm8k,gsm8k_format]"
    with pytest.raises(UserError, match="would leave out unsolved prompts"):
        prepare_run(tmp_path / "refused", [*retiring, both, "reward.weights=[0.5,1]"])
    prepare_run(tmp_path / "weighted", [*retiring, both, "reward.weights=[1,0.5]"])
    prepare_run(tmp_path / "raised", [*retiring, both, "evaluation.pass_score=2"])
    assert "pass_score" not in capsys.readouterr().err
    prepare_run(tmp_path / "own", [*retiring, "reward.function=[gsm8k,mine.py:tidy]"])
    assert "any one of gsm8k, tidy" in capsys.readouterr().err
    prepare_run(tmp_path / "evaluated", [*settings, both, "data.eval_path=sums.jsonl"])
    assert "pass@k counts it" in capsys.readouterr().err


def test_another_pass_score_leaves_the_best_export_its_place():
    assert not Period(changes={"evaluation.pass_score": [1, 2]}).scoring_checksum(True)


def test_neither_another_day_nor_a_repeated_setting_makes_rows_new(assets, tmp_path, monkeypatch):
    Path("dated.jinja").write_text("{{ strftime_now(' w%d') }}{{ messages[0].content }}")
    append_lines(Path("rows.jsonl"), [{"prompt": " w5"}] * 5)
    settings = ["data.path=rows.jsonl", "data.chat=true", "data.chat_template=dated.jinja"]

    def today_is(day):
        clock = Mock(wraps=datetime, now=lambda: datetime(2030, 1, day))
        for module in ("real_hpc.data.chats", "transformers.utils.chat_template_utils"):
            monkeypatch.setattr(f"{module}.datetime", clock)

    today_is(11)
    folder = prepare_run(tmp_path / "run", [*tiny(assets, "grpo"), *settings])
    today_is(12)
    [same] = prepare_resume([folder], ["data.path=rows.jsonl"])
    assert not same.inputs.periods
    assert {tuple(row.prompt_ids) for row in RowStore(same.rows_file("train"), None)} == {(11, 5)}
    Path("rows.jsonl").unlink()
    assert not prepare_resume([folder], ["data.chat=true"])[0].inputs.periods


def test_naming_one_file_of_a_list_makes_rows_new(assets, tmp_path):
    for number in (5, 6, 7):
        append_lines(Path(f"{number}.jsonl"), [{"prompt": f" w{number}"}] * 5)
    folder = prepare_run(tmp_path / "run", [*tiny(assets, "grpo"), "data.path=[5.jsonl,6.jsonl]"])
    [changed] = prepare_resume([folder], ["data.path.1=7.jsonl"])
    assert {row.prompt_ids[-1] for row in RowStore(changed.rows_file("train"), None)} == {5, 7}


def test_another_label_is_another_reward_and_only_a_lower_prompt_limit_empties_the_queue():
    relabelled = Period(changes={"data.label_key": ["old", "new"]})
    assert relabelled.empties_queue and relabelled.recalls_retired_rows and relabelled.scoring_checksum(True)
    limits = [Period(changes={"max_prompt_length": [8, new]}).empties_queue for new in (4, 16)]
    assert limits == [True, False]


@pytest.mark.slow
def test_new_data_begins_a_stage_that_keeps_the_optimizer(assets, tmp_path):
    folder = run(tmp_path / "run", [*tiny(assets, "sft"), "iterations=2"])
    plain = Plain(assets, folder.read_config()).run()
    rows = [{"prompt": f" w{9 + at}" * 9, "chosen": " w7 w8", "rejected": " w5"} for at in range(3)]
    append_lines(Path("new.jsonl"), rows)
    before = folder.config.read_text(), folder.manifest.read_text(), folder.rows("train").read_bytes()
    with pytest.raises(UserError, match="new.jsonl, line 1: the row has 12 tokens"):
        prepare_resume([folder], ["data.path=new.jsonl", "context_length=11", "iterations=3"])
    assert (
        folder.config.read_text(),
        folder.manifest.read_text(),
        folder.rows("train").read_bytes(),
    ) == before

    # Naming the same rows again is no change, so the run keeps its place in them.
    [same] = prepare_resume([folder], [f"data.path={assets}/pairs.jsonl", "iterations=3"])
    assert not same.inputs.periods
    # The rows of a source without weight are never trained on, and its lengths are not planned for.
    sources = [f"data.path=[new.jsonl,{assets}/pairs.jsonl]", "data.weights=[1,0]"]
    [changed] = prepare_resume([folder], [*sources, "epochs=0.8"])
    assert changed.workload.lengths.mean_prompt == 9
    assert changed.iterations == 2 + 2 and "new training rows" in str(changed.period)
    Path("new.jsonl").rename("moved.jsonl")
    finish(folder)
    new_rows = [{"prompt": [9 + at] * 9, "chosen": [7, 8]} for at in range(3)]
    for plain.iteration, positions in ((3, range(5)), (4, range(5, 10))):
        plain.config.iterations = 4
        plain.sft([new_rows[position % 3] for position in positions])
    assert_matches_plain(folder, plain)
    assert metrics_of(folder, "data_source/new/prompts") == [None, None, 5, 5]
    assert list(folder.inputs.glob("*.arrow")) == [Experiment.load(folder).rows_file("train")]
