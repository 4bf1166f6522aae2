"""A built-in reward reads a ground truth as it was meant, or the launch refuses its row."""

from pathlib import Path

import pytest

from real_hpc.core.errors import UserError
from real_hpc.core.run_folder import RunFolder
from real_hpc.data.store import RowStore
from real_hpc.launchers.resume import prepare_resume
from real_hpc.rewards.gsm8k import gsm8k
from real_hpc.rewards.latex import same_answer
from tests.support.runs import in_process, prepare, run, tiny
from tests.support.slurm import ONE_RANK

DAMAGED = ["#DIV/0!", "#N/A", "Err:502", "#####", "1.23457E+11", "1E+03", "3-May", "Jan-02", "01/02/2024"]
DAMAGED += ["2024-01-02 00:00:00", "nan", True, [1, 2]]
DAMAGED += ["n/a", "NULL", "-", "#ЗНАЧ!", "#¡DIV/0!", "2024/01/02", "1/2/24 12:00 AM", "3月4日"]


@pytest.mark.parametrize("reward", [gsm8k, same_answer])
def test_a_number_is_read_however_it_is_spelled(reward):
    spellings = {
        "1197": ["1 197", "1\xa0197", "1\u202f197", "1'197", "1,197", "$1,197.00", "1197 €", 1197.0, [1197]],
        "-5": ["\u22125", "-$5", " -5 ", "2 - 7\n#### -5\nThe answer is: -5"],
        "0.00001": [1e-05, "1E-05"],
        "1250": ["1.250E+03", "\uff11\uff12\uff15\uff10"],
        "0.75": ["3/4", r"\frac{3}{4}", r"So $\boxed{0.75}$."],
    }
    for number, truths in spellings.items():
        for truth in truths:
            assert reward([rf"\boxed{{{number}}}", r"\boxed{197}"], answer=[truth] * 2) == [1, 0], truth
    for truth in DAMAGED:
        with pytest.raises(UserError, match="the ground truth"):
            reward(["1"], answer=[truth])


def test_gsm8k_takes_a_sentence_with_one_number_and_guesses_at_nothing():
    truths = ["18 eggs", "It is $18.", "18%", "x = 18", "2 and 9, so the answer is 18.", "$18$", "**18**"]
    assert gsm8k(["18"] * len(truths), answer=truths) == [1] * len(truths)
    for truth in [
        "3,5",
        "0,125",
        "1.197,50",
        "(5)",
        "5-",
        "2 million",
        "2 millions",
        "3 fifths",
        "5 万",
        "not 5",
        "1.5k",
        "12:30",
        "3 or 5",
        "1 1/2",
        "",
    ]:
        with pytest.raises(UserError, match="the ground truth"):
            gsm8k(["5"], answer=[truth])


@pytest.mark.parametrize(
    ("reward", "last_row", "message"),
    [
        ("gsm8k", "w5,", "is empty"),
        ("math", "w5,", "is empty"),
        ("math", 'w5,"3,5"', "decimal comma"),
        ("math", r"w5,\text{}", "no answer that math-verify can find"),
        ("gsm8k", "w5;1.197", "thousands or decimals"),
        ("math", "w5\t1,197", "thousands or decimals"),
    ],
)
def test_every_rows_truth_is_read_before_queueing(reward, last_row, message, assets, tmp_path):
    delimiter = last_row[2]
    Path("rows.csv").write_text(f"Question{delimiter}Answer\n" + f"w5{delimiter}7\n" * 14 + last_row)
    settings = [
        "data.path=rows.csv",
        f"reward.function={reward}",
        "reward.error_score=0",
        "reward.trial=false",
    ]
    with pytest.raises(UserError, match=f"rows.csv, line 16: .*{message}"):
        prepare(tmp_path / "run", [*tiny(assets, "grpo"), *settings])


@pytest.mark.slow
def test_the_truths_of_new_rows_are_read_at_a_resume(assets, tmp_path):
    Path("old.csv").write_text("Question;Answer\n" + "w5;7\n" * 8)
    Path("new.csv").write_text("Question;Answer\n" + "w6;7\n" * 8 + "w5;1.197")
    settings = "data.path=old.csv reward.function=gsm8k reward.error_score=0 reward.trial=false iterations=1"
    folder = run(tmp_path / "run", [*tiny(assets, "grpo"), *settings.split()])
    with pytest.raises(UserError, match="new.csv, line 10: .*thousands or decimals") as refusal:
        prepare_resume([folder], ["data.path=new.csv", "iterations=2"])
    assert "keeps its rows" not in str(refusal.value)


def test_the_truths_of_rows_that_only_a_longer_point_keeps_are_read(assets):
    Path("rows.csv").write_text("Question,Answer\n" + "w5,7\n" * 8 + "w5 " * 20 + ",#N/A")
    settings = "data.path=rows.csv data.overlong=drop reward.function=gsm8k reward.trial=false plan=symmetric"
    with pytest.raises(UserError, match="rows.csv, line 10"):
        in_process(
            "render", "-m", *tiny(assets, "grpo"), *ONE_RANK, *settings.split(), "context_length=32,64"
        )


@pytest.mark.parametrize("reward", [gsm8k, same_answer])
def test_verl_s_truth_comes_before_a_leftover_answer(reward):
    columns = {"answer": ["3", "3"], "reward_model": [{"ground_truth": "12"}, "a model's name"]}
    assert reward([r"\boxed{12}", r"\boxed{3}"], **columns) == [1, 1]


def test_another_row_may_show_that_the_point_is_the_decimal_mark(assets, tmp_path):
    Path("rows.csv").write_text("Question;Answer\nw5;1.125\nw6;1,197\nw7;3.5\nw8;4\n")
    settings = ["data.path=rows.csv", "reward.function=gsm8k", "reward.trial=false"]
    prepare(tmp_path / "run", [*tiny(assets, "grpo"), *settings])
    answers = [row.cells["Answer"] for row in RowStore(RunFolder(tmp_path / "run").rows("train"), None)]
    assert gsm8k(["9/8", "1197", "3.5", "4"], answer=answers) == [1] * 4


def test_a_function_that_reads_openrlhfs_labels_needs_their_column(assets, tmp_path):
    Path("reward.py").write_text("def reward_func(queries, prompts, labels): return [float(labels[0])]")
    settings = [*tiny(assets, "grpo"), "reward.function=reward.py"]
    with pytest.raises(UserError, match="set data.label_key to one of .*number"):
        prepare(tmp_path / "refused", settings)
    prepare(tmp_path / "run", [*settings, "data.label_key=number"])


@pytest.mark.parametrize(
    "solution",
    [
        "#### Conclusion\nThe answer is $\\boxed{4}$",
        "#### Step 1\nx=2\n#### Step 2\nSo $\\boxed{4}$.",
        "2 + 2\n#### 4\nWell done",
    ],
)
def test_a_markdown_heading_is_not_the_answer(solution):
    responses = ["\\boxed{4}", "\\boxed{2}"]
    assert gsm8k(responses, [solution] * 2) == same_answer(responses, [solution] * 2) == [1, 0]
    with pytest.raises(UserError, match="several lines"):
        gsm8k(responses, ["#### Step 2\nSo it is 4."] * 2)
