"""Reward functions behave as in plain Python, and get what TRL and verl would give them."""

import math
import os
import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import pytest

from real_hpc.core.config import RewardConfig
from real_hpc.core.errors import UserError
from real_hpc.core.files import append_lines
from real_hpc.rewards.functions import FunctionPool, trainer_state
from real_hpc.rewards.gsm8k import gsm8k
from real_hpc.rewards.latex import same_answer
from real_hpc.supervision.supervisor import STOP_SIGNALS
from tests.support.runs import prepare, tiny

CELLS = {"data_source": "sums", "reward_model": {"ground_truth": "yes"}, "extra_info": {"bonus": 2}}


def pool_of(code, name="f", file="reward.py", **settings):
    Path(file).write_text(code)
    return closing(FunctionPool(RewardConfig(function=[f"{Path(file).absolute()}:{name}"], **settings)))


def score(pool, rows=1, texts=("yes", "no")):
    group = {"prompt": "p", "texts": list(texts), "ids": [[1]] * len(texts), "cells": CELLS}
    return pool.score([group] * rows, ["a row"] * rows, trainer_state(3, 10, 0.3, 1))


def totals(code, rows=1, **options):
    with pool_of(code, **options) as pool:
        return score(pool, rows).totals


def wait_until(condition):
    for _ in range(200):
        if condition():
            return
        time.sleep(0.05)
    raise AssertionError("the wait ended")


@contextmanager
def signals_ignored_as_in_a_rank():
    before = {number: signal.signal(number, signal.SIG_IGN) for number in STOP_SIGNALS}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


def test_children_can_be_terminated():
    code = """
import multiprocessing, signal, subprocess, time
def f(completions):
    forked = multiprocessing.Process(target=time.sleep, args=(60,))
    forked.start(); forked.terminate(); forked.join()
    program = subprocess.Popen(["sleep", "60"])
    program.send_signal(signal.SIGINT)
    return [forked.exitcode, program.wait()]
"""
    with signals_ignored_as_in_a_rank():
        assert totals(code, timeout_seconds=20) == [[-signal.SIGTERM, -signal.SIGINT]]


STARTS_CHILDREN = """
import subprocess
def f(completions):
    orphan = subprocess.check_output("setsid sleep 600 >/dev/null & echo $!", shell=True)
    return [subprocess.Popen(["sleep", "600"]).pid, int(orphan)]
"""


def test_children_end_with_the_pool_and_with_a_killed_rank():
    [pids] = totals(STARTS_CHILDREN)
    assert not any(psutil.pid_exists(int(pid)) for pid in pids)
    rank = """
import os
from real_hpc.core.config import RewardConfig
from real_hpc.rewards.functions import FunctionPool
pool = FunctionPool(RewardConfig(function=["reward.py:f"], workers=1))
group = {"prompt": "", "texts": ["", ""], "ids": [[], []], "cells": {}}
print(*map(int, pool.score([group], [""], {}).totals[0]), flush=True)
os.kill(os.getpid(), 9)
"""
    pids = subprocess.run([sys.executable, "-c", rank], stdout=subprocess.PIPE, timeout=60).stdout.split()
    assert len(pids) == 2
    wait_until(lambda: not any(psutil.pid_exists(int(pid)) for pid in pids))


@pytest.mark.parametrize("file", ["reward.py", "json.py", "my-reward.v2.py"])
def test_a_spawned_process_can_import_the_file(file):
    code = """
import concurrent.futures, multiprocessing
def length(text):
    return len(text)
def f(completions):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(length, completions))
"""
    Path("code").mkdir()
    assert totals(code, file=f"code/{file}", workers=1) == [[3, 2]]


JUDGE = """
import asyncio
gate, running, most = asyncio.Semaphore({gate}), 0, 0
async def f(solution_str):
    global running, most
    async with gate:
        running += 1
        most = max(most, running)
        await asyncio.sleep(0.2)
        running -= 1
    return most
"""


@pytest.mark.parametrize("gate, concurrency, most", [(99, 64, 16), (99, 4, 4), (2, 64, 2)])
def test_async_calls_overlap_up_to_the_limit_on_one_event_loop(gate, concurrency, most):
    # With a gate of 2, the last call queues for longer than the time limit.
    with pool_of(JUDGE.format(gate=gate), workers=1, concurrency=concurrency, timeout_seconds=1.2) as pool:
        for _iteration in range(2):
            assert max(map(max, score(pool, rows=8).totals)) == most


def test_a_plain_function_may_run_its_own_event_loop():
    assert totals("import asyncio\ndef f(completions): return asyncio.run(asyncio.sleep(0, [1, 2]))") == [
        [1, 2]
    ]


@pytest.mark.parametrize(
    "code",
    [
        "def compute_score(**kwargs): return inner(**kwargs)",
        "def compute_score(data_source, **kwargs): return inner(data_source, **kwargs)",
        "def compute_score(data_sources, solution_strs, ground_truths, extra_infos, scale):\n"
        "    rows = zip(data_sources, solution_strs, ground_truths, extra_infos)\n"
        "    return [inner(*row, scale) for row in rows]",
        "class Judge:\n"
        "    async def __call__(self, solution_str, **rest):\n"
        "        return inner(solution_str=solution_str, **rest)\n"
        "compute_score = Judge()",
    ],
)
def test_verls_conventions(code):
    inner = """
def inner(data_source, solution_str, ground_truth, extra_info, scale):
    return {"score": scale * (solution_str == ground_truth) + extra_info["bonus"] + len(data_source)}
"""
    assert totals(inner + code, name="compute_score", reward_kwargs={"scale": 10}, workers=1) == [[16, 6]]


def test_trls_conventions():
    code = """
def compute_score(**kwargs):
    kwargs["log_metric"]("size", len(kwargs["completions"]))
    kwargs["log_extra"]("upper", [text.upper() for text in kwargs["completions"]])
    return [kwargs["trainer_state"].global_step / kwargs["trainer_state"].max_steps, None]
"""
    with pool_of(code, "compute_score") as pool:
        scores = score(pool)
    assert scores.totals[0][0] == 0.3 and math.isnan(scores.totals[0][1])
    assert (scores.metrics, scores.extras) == (
        {"size": [2]},
        {(0, 0): {"upper": "YES"}, (0, 1): {"upper": "NO"}},
    )
    with pytest.raises(UserError, match="no function takes 'scael'"):
        totals("def f(completions, scale=1): pass", reward_kwargs={"scael": 2})


@pytest.mark.parametrize(
    "kind, fault",
    [
        ("def", "1 / 0"),
        ("def", "time.sleep(60)"),
        ("def", "sys.exit(1)"),
        ("async def", "os._exit(1)"),
        ("async def", "await asyncio.sleep(60)"),
        pytest.param("async def", "time.sleep(60)", marks=pytest.mark.slow),
    ],
)
def test_a_fault_costs_only_its_own_response(kind, fault):
    code = "import asyncio, os, sys, time\n"
    code += f"{kind} f(solution_str): return ({fault}) if solution_str == 'b' else 1"
    with pool_of(code, error_score=-1, timeout_seconds=1, workers=1) as pool:
        scores = score(pool, texts="abc")
    assert (scores.totals, scores.failed_calls) == ([[1, -1, 1]], 1)


def test_a_worker_that_is_killed_from_outside_is_replaced():
    code = """
import os, pathlib, signal
def f(completions):
    if pathlib.Path("warn").exists():  # as Slurm does before the time limit
        pathlib.Path("warn").unlink()
        os.killpg(0, signal.SIGUSR1)
    return [os.getpid()] * 2
"""
    with pool_of(code, workers=1) as pool:
        first = int(score(pool).totals[0][0])
        os.kill(first, signal.SIGKILL)
        wait_until(lambda: not psutil.pid_exists(first))
        second = score(pool).totals[0][0]
        Path("warn").touch()
        assert len({first, second, score(pool).totals[0][0]}) == 3


@pytest.mark.parametrize(
    "body, refused",
    [
        ("def f(completions, numbr): return numbr", True),
        ("def f(completions, **columns): return columns['numbr']", True),
        ("def f(solution_str, extra_info): return extra_info['bonsu']", True),
        ("def f(completions): import no_such_judge", True),
        ("def f(completions, **columns): return [columns.get('numbr')[0]] * 8", True),
        ("def f(solution_str, ground_truth): return solution_str == ground_truth.strip()", True),
        ("def f(completions): return len(completions[0])", True),
        ("import re\ndef f(solution_str): return float(re.search('<result>(.)', solution_str)[1])", False),
        ("def f(completions): return [{'A': 1}[text] for text in completions]", False),
        ("def f(solution_str): return int(solution_str[:1], 2)", False),
    ],
)
def test_error_score_does_not_hide_a_function_that_always_fails(body, refused, assets, tmp_path, capsys):
    Path("reward.py").write_text(body)
    overrides = [*tiny(assets, "grpo"), "reward.function=reward.py:f", "reward.error_score=0"]
    if refused:
        with pytest.raises(UserError, match="every score would be reward.error_score"):
            prepare(tmp_path / "run", overrides)
    else:
        prepare(tmp_path / "run", overrides)
        assert "failed on a trial response" in capsys.readouterr().err


@pytest.mark.parametrize(
    "truth, response, right",
    [
        ("1250", r"\boxed{1{,}250}", 1),
        ("1250", r"\boxed{\$1,\!250.00}", 1),
        ("18", r"\boxed{18/5}", 0),
        ("18", r"\boxed{\frac{18}{5}}", 0),
        ("5", r"\boxed{\frac{18}{5}}", 0),
        ("18", r"\boxed{\dfrac{36}{2}}", 1),
        ("-3", r"\boxed{-\frac{6}{2}}", 1),
        ("18", r"\boxed{18^2}", 0),
        ("18", r"\boxed{18\pi}", 0),
        ("18", r"\boxed{\sqrt{18}}", 0),
        ("18", r"\boxed{18\frac{1}{2}}", 0),
        ("18", r"\boxed{x = 18}", 1),
        ("18", r"\boxed{18 \text{ dollars}} after 3 days", 1),
    ],
)
def test_answers_in_latex(truth, response, right):
    assert gsm8k([response], answer=[truth]) == same_answer([response], answer=[truth]) == [right]


@pytest.mark.parametrize(
    "response, right",
    [
        *((text, 1) for text in ("#### 18\n- 3 eggs", "#### 18 - that is all", r"\boxed{18\text{ cm}^2}")),
        *((rf"\boxed{{{text}}}", 1) for text in (r"\text{Answer: } 18", r"\$ 18", "£18", "{18}", "**18**")),
        *((rf"\boxed{{{text}}}", 1) for text in (r"\displaystyle 18", r"\boldsymbol{18}", r"\text{18 eggs}")),
        *(
            (rf"\boxed{{{text}}}", 0)
            for text in (r"18 \pm 2", r"18+\pi", r"18 \over 5", "18x", "18!", "18, 5")
        ),
        *((rf"\boxed{{{text}}}", 0) for text in (r"18 \text{ or } 5", r"\frac{\sqrt{3}}{18}", r"18.\bar{3}")),
        ("#### 18/5", 0),
        pytest.param("18" + ",000" * 1500, 0, id="a repetition"),
    ],
)
def test_gsm8k_reads_one_plain_number(response, right):
    assert gsm8k([response], answer=[None], reward_model=[{"ground_truth": 18}]) == [right]


def test_each_response_has_its_own_cells_and_a_worker_exits_cleanly():
    code = """
log = open("log", "w")
def f(extra_info, completions):
    log.write("called")
    return [each.pop("bonus") for each in extra_info]
"""
    assert totals(code, workers=1) == [[2, 2]] and Path("log").read_text() == "called"


def test_a_hung_call_does_not_fail_those_that_wait_for_its_lock():
    code = """
import asyncio
lock = asyncio.Lock()
async def f(solution_str):
    async with lock:
        return await asyncio.sleep(60 * (solution_str == "a"), 1)
"""
    with pool_of(code, error_score=-1, timeout_seconds=1, workers=1) as pool:
        assert score(pool, texts="abc").totals == [[-1, 1, 1]]


def test_the_math_reward_compares_expressions():
    truths = [r"\frac{\sqrt{2}}{2}", r"So $\boxed{x+1}$.", "3 + 4\n#### 7", ""]
    responses = [r"\boxed{\frac{1}{\sqrt{2}}}", r"\boxed{1+x}", r"\boxed{8}", "1"]
    assert same_answer(responses, answer=truths) == [1, 1, 0, None]
    with closing(FunctionPool(RewardConfig(function=["math"], workers=1))) as pool:
        group = {"prompt": "p", "texts": ["$0.5$", "2"], "ids": [[], []], "cells": {"solution": "1/2"}}
        assert pool.score([group], ["a row"], {}).totals == [[1, 0]]


@pytest.mark.parametrize(
    "result", ["right", "{'rewards': right, 'scores': right, 'extra_logs': {'seen': right}}"]
)
def test_openrlhfs_convention(result):
    Path("reward.py").write_text(f"""
import numpy
def reward_func(queries, prompts, answers, **kwargs):
    right = numpy.array([float(q[len(p):] == a) for q, p, a in zip(queries, prompts, answers)])
    return {result}
""")
    group = {"prompt": "p", "texts": ["yes", "no"], "ids": [[1], [2]], "cells": CELLS | {"Gold": "no"}}
    group |= {"rendered_prompt": "<p>", "queries": ["<p>yes", "<p>no"]}
    for label_key, expected in ((None, [1, 0]), ("gold", [0, 1])):
        with closing(FunctionPool(RewardConfig(function=["reward.py"], workers=1), label_key)) as pool:
            scores = pool.score([group], ["a row"], {})
        assert scores.totals == [expected]
        assert scores.parts.get("reward_func/seen") == (expected if "seen" in result else None)


def test_a_dropped_episode_counts_in_no_function_s_mean(capsys):
    with pool_of("def f(completions): return [len(each) for each in completions]") as pool:
        group = {"prompt": "p", "texts": ["yes", ""], "ids": [[1], []], "cells": {}}
        [results] = pool.results([pool.begin(group, {})], ["a row"])
        scores = pool.total({0: results}, ["a row"], [2], {(0, 1)})
    assert (scores.parts, scores.by_name[0, 1], capsys.readouterr().err) == ({"f": [3]}, {"f": None}, "")


def test_a_side_value_that_is_no_float_is_left_out():
    result = "dict(score=1, a=sympy.Symbol('x'), b=10**400, c=True, d='5')"
    with pool_of(f"import sympy\ndef f(solution_str): return {result}") as pool:
        assert score(pool).parts == {"f": [1, 1], "f/c": [1, 1]}


def test_the_trial_reaches_every_source_that_is_used(assets, tmp_path):
    Path("reward.py").write_text("def f(data_source, solution_str): return {'known': 1}[data_source]")
    for name, sources in (("first", ["known"] * 5), ("second", ["known"] * 5 + ["new"])):
        append_lines(Path(f"{name}.jsonl"), [{"prompt": " w5", "data_source": each} for each in sources])
    overrides = [*tiny(assets, "grpo"), "reward.function=reward.py:f", "data.path=[first.jsonl,second.jsonl]"]
    with pytest.raises(UserError, match="second.jsonl, line 6.*KeyError"):
        prepare(tmp_path / "refused", overrides)
    assert prepare(tmp_path / "run", [*overrides, "data.weights=[1,0]"]).plan.exists()
