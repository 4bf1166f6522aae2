"""Tools and environments that are slow, loud, random or broken."""

import sys
import textwrap
from contextlib import closing
from pathlib import Path

import pytest

from real_hpc.core.config import ToolsConfig
from real_hpc.core.errors import UserError
from real_hpc.core.trajectory import Trajectory
from real_hpc.rollout.episodes import Episode
from real_hpc.rollout.tools.toolbox import Output, Toolbox
from real_hpc.user_code import pool

SOURCE = """
    import asyncio, os, pathlib, random, signal, time

    def run(code):
        signal.alarm(0)  # only a process's main thread may
        return eval(code)

    async def nap(seconds):
        await asyncio.sleep(seconds)
        return "awake"

    def meet(count):
        folder = pathlib.Path(__file__).with_name("met")
        folder.mkdir(exist_ok=True)
        (folder / str(os.getpid())).touch()
        while len(list(folder.iterdir())) < count:
            time.sleep(0.01)
        return "met"

    class Game:
        def __init__(self):
            self.secret, self._moves = random.random(), []

        def reset(self, level, seed):
            self.number = random.randrange(10**9)
            return f"{1 / level} {self.number} {seed}"

        def move(self, code):
            self._moves.append(eval(code))
            return self._moves

        @property
        def count(self):
            return len(self._moves)

        async def get_reward(self):
            return sum(self._moves)

    class Hanging(Game):
        def get_reward(self):
            time.sleep(99)

    class Remote:
        async def reset(self):
            self.first = random.random()
            await asyncio.sleep(0.01)
            self.second = random.random()

        async def wait_for(self, name):
            while not pathlib.Path(name).exists():
                await asyncio.sleep(0.01)

        def get_reward(self):
            return self.first + self.second

    class Judged(Remote):
        def get_reward(self):
            time.sleep(1)
            return 1

    class Jury(Remote):
        def get_reward(self):
            return len(meet(4))
"""


@pytest.fixture
def toolbox(tmp_path, request):
    (file := tmp_path / "tools.py").write_text(textwrap.dedent(SOURCE))
    functions = [f"{file}:{name}" for name in ("run", "nap", "meet")]
    settings = {"timeout_seconds": 1.5, "max_output": 40, "workers": 1} | getattr(request, "param", {})
    with closing(
        Toolbox(ToolsConfig(functions, f"{file}:{settings.pop('kind', 'Game')}", **settings))
    ) as toolbox:
        yield toolbox


def episode(key=0, seed=0, level=1):
    return Episode(Trajectory(key), None, None, {"level": level, "unused": 1}, seed, "line 3")


def use(toolbox, player, *calls):
    given = [{"name": name, "arguments": arguments} for name, arguments in calls]
    return toolbox.start(toolbox.use(player, given)).result(60)


@pytest.mark.slow
def test_every_failure_goes_back_as_an_error_and_the_other_calls_are_answered(toolbox):
    cases = [
        ("run", {"code": "1 / 0"}, "{'error': 'division by zero'}", "failed"),
        ("run", {"code": "time.sleep(99)"}, "{'error': 'it timed out after 1.5 s'}", "timed_out"),
        ("nap", {"seconds": 99}, "{'error': 'it timed out after 1.5 s'}", "timed_out"),
        ("nap", {"seconds": 0}, "awake", None),
        ("run", {"code": "os._exit(3)"}, "{'error': 'its process ended with status 3'}", "failed"),
        ("run", {"code": "exit(0)"}, "{'error': '0'}", "failed"),
        ("run", {"code": "'a' * 100 + 'z'"}, f"{'a' * 20}[61 characters left out]{'a' * 19}z", None),
        ("run", {"code": "'\\ud800'"}, "?", None),
        ("runs", {}, str({"error": "Tool runs not found. Did you mean run?"}), "malformed"),
    ]
    outputs = use(toolbox, episode(), *(case[:2] for case in cases))
    assert [output[:2] for output in outputs] == [case[2:] for case in cases]


def test_an_error_shows_the_model_no_exported_key(request, monkeypatch):
    monkeypatch.setenv("SEARCH_KEY", "Qz9" * 6)
    [output] = use(
        request.getfixturevalue("toolbox"), episode(), ("run", {"code": "{}[os.getenv('SEARCH_KEY')]"})
    )
    assert output.text == str({"error": "'***'"})


@pytest.mark.parametrize("toolbox", [{"workers": 5, "timeout_seconds": 30}], indirect=True)
@pytest.mark.slow
def test_plain_functions_that_wait_get_more_processes(toolbox):
    assert use(toolbox, episode(), *[("meet", {"count": 5})] * 5) == [Output("met")] * 5


@pytest.mark.parametrize("toolbox", [{"workers": 2}], indirect=True)
def test_a_seed_gives_one_task_in_any_process_and_a_call_one_random_result(toolbox):
    players = [episode(key, seed) for key, seed in enumerate([7, 7, 7, 8])]
    tasks = [toolbox.start(toolbox.reset(each)).result(60) for each in players]
    assert tasks[0] == tasks[1] == tasks[2] != tasks[3] and tasks[0].endswith(" 7")
    draw = "run", {"code": "random.random()"}
    first, again, other = (use(toolbox, players[at], draw, draw) for at in (0, 0, 1))
    assert first == again != other and first[0] != first[1]
    with pytest.raises(UserError, match="reset failed on line 3: it raised ZeroDivisionError"):
        toolbox.start(toolbox.reset(episode(9, level=0))).result(60)


@pytest.mark.parametrize("toolbox", [{"kind": "Hanging"}], indirect=True)
def test_a_get_reward_that_hangs_stays_a_failure_although_the_replay_differs(toolbox):
    player = episode()
    toolbox.start(toolbox.reset(player)).result(60)
    use(toolbox, player, ("move", {"code": "os.getpid()"}))
    toolbox.start(toolbox.finish(player, scores=True)).result(60)
    trajectory = player.trajectory
    assert (
        "timed out" in trajectory.reward and trajectory.can_be_scored and trajectory.attributes["count"] == 1
    )


@pytest.mark.slow
def test_an_environment_is_rebuilt_after_a_neighbour_hangs_or_it_crashes(toolbox, capsys):
    players = [episode(key) for key in range(2)]
    for player in players:
        toolbox.start(toolbox.reset(player)).result(60)
        assert use(toolbox, player, ("move", {"code": "1"}), ("move", {"code": "2"}))[1].text == "[1, 2]"
    assert use(toolbox, players[1], ("move", {"code": "time.sleep(99)"}))[0].problem == "timed_out"
    crash, after = use(toolbox, players[0], ("move", {"code": "os._exit(1)"}), ("move", {"code": "4"}))
    assert crash.problem == "failed" and after.text == "[1, 2, 4]"
    for player in players:
        toolbox.start(toolbox.finish(player, scores=True)).result(60)
    assert [(each.trajectory.reward, each.trajectory.attributes["count"]) for each in players] == [
        (7, 3),
        (3, 2),
    ]
    assert "rebuilt" not in capsys.readouterr().err
    assert all(each.trajectory.can_be_scored for each in players)

    use(toolbox, player := episode(2), ("move", {"code": "os.getpid()"}), ("move", {"code": "os._exit(1)"}))
    use(toolbox, player, ("move", {"code": "1"}))
    assert "was rebuilt, and move then gave another output" in capsys.readouterr().err
    assert not player.trajectory.can_be_scored


@pytest.mark.parametrize("toolbox", [{"kind": "Remote", "timeout_seconds": 60}], indirect=True)
def test_async_environments_in_one_process_get_one_task_and_end_while_another_waits(toolbox, tmp_path):
    waiter, *players = [episode(key) for key in range(6)]
    for future in [toolbox.start(toolbox.reset(each)) for each in (waiter, *players)]:
        future.result(60)
    waiting = toolbox.start(
        toolbox.use(waiter, [{"name": "wait_for", "arguments": {"name": str(tmp_path / "go")}}])
    )
    for player in players:
        toolbox.start(toolbox.finish(player, scores=True)).result(30)
    (tmp_path / "go").touch()
    assert waiting.result(30) == [Output("None")]
    assert len({each.trajectory.reward for each in players}) == 1


@pytest.mark.parametrize("toolbox", [{"kind": "Judged", "timeout_seconds": 2.5}], indirect=True)
@pytest.mark.slow
def test_plain_rewards_do_not_use_up_the_time_of_an_async_call_in_their_process(toolbox, tmp_path):
    waiter, *players = [episode(key) for key in range(5)]
    for each in (waiter, *players):
        toolbox.start(toolbox.reset(each)).result(60)
    call = {"name": "wait_for", "arguments": {"name": str(tmp_path / "go")}}
    waiting = toolbox.start(toolbox.use(waiter, [call]))
    for player in players:
        toolbox.start(toolbox.finish(player, scores=True)).result(30)
    (tmp_path / "go").touch()
    assert waiting.result(30) == [Output("None")]


@pytest.mark.parametrize("toolbox", [{"kind": "Jury", "workers": 4, "timeout_seconds": 20}], indirect=True)
def test_plain_rewards_beside_async_methods_get_all_the_workers(toolbox):
    players = [episode(key) for key in range(4)]
    for future in [toolbox.start(toolbox.finish(each, scores=True)) for each in players]:
        future.result(60)
    assert [each.trajectory.reward for each in players] == [3] * 4


def test_the_work_of_handing_out_a_call_does_not_grow_with_the_calls_that_wait():
    lines = 0

    def count_lines(frame, event, _):
        nonlocal lines
        lines += event == "line"
        return count_lines if frame.f_code.co_filename == pool.__file__ else None

    def lines_per_call(calls):
        nonlocal lines
        lines = 0
        sys.settrace(count_lines)
        try:
            for number in range(calls):
                workers.submit(pool.Call(0, None, worker=[None, 1][number % 2]))
            done = 0
            while done < calls:
                done += len(workers.advance())
        finally:
            sys.settrace(None)
        return lines / calls

    Path("idle.py").write_text(
        "def f(request): pass\nf.description = {'concurrent': False}\nload = lambda _: [f]"
    )
    with closing(
        pool.ProcessPool("idle.py:load", None, workers=2, concurrency=1, timeout_seconds=60)
    ) as workers:
        lines_per_call(2)  # both workers have started
        assert lines_per_call(2048) < 3 * lines_per_call(32)
