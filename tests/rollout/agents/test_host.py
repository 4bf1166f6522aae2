"""The endpoint and the agents' processes, with the engine's real scheduler and a scripted model."""

import json
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from benchmarks.agents import ScriptedReplica
from real_hpc.core.config import AgentConfig, Config, GenerationConfig, RewardConfig, RolloutConfig
from real_hpc.core.errors import UserError
from real_hpc.core.trajectory import Group, join_groups, read_groups
from real_hpc.rollout.agents import endpoint
from real_hpc.rollout.agents.exchanges import with_shared_prompt
from real_hpc.user_code import pool
from tests.rollout.agents import played
from tests.rollout.agents.played import TOOLS, user
from tests.support.plain_tools import CALLS, PIECES, TEMPLATE, character_tokenizer

TOKENIZER = character_tokenizer(TEMPLATE + "{# It knows <think>. #}")
CALL = next(iter(CALLS))


def say(context):
    text = TOKENIZER.decode(context)
    if text.endswith("twice;u:Go<|im_end|>\na:"):
        return [PIECES.index(CALL), 0]
    if text.endswith("u:Slow<|im_end|>\na:"):
        time.sleep(0.05)
    if "Last, please" in text:
        Path(text.split("'")[1]).touch()
    return TOKENIZER.encode("<think>hm</think>yes<|im_end|>" if "Think" in text else "one two<|im_end|>")


def new_replica(error_score=-1.0, keep_cache=False, **settings):
    config = Config(
        context_length=400,
        max_prompt_length=100,
        generation=GenerationConfig(100),
        rollout=RolloutConfig(keep_cache=keep_cache),
        reward=RewardConfig(error_score=error_score),
        agent=AgentConfig(f"{played.__file__}:play", 600, workers=1, settle_seconds=0.1, **settings),
    )
    return closing(ScriptedReplica(config, TOKENIZER, say))


@pytest.fixture(scope="module")
def replica():
    with new_replica() as replica:
        yield replica


def rows_of(*episodes):
    return [
        dict(zip(("name", "argument"), each), log=f"{Path.cwd()}/{at}.json")
        for at, each in enumerate(episodes)
    ]


def play_one(replica, *episode):
    """Returns the trajectory, and the status and body of each reply."""
    [trajectory] = replica.play(rows_of(episode))
    return trajectory, json.loads(Path("0.json").read_text())


def text_of(trajectory, flags=slice(None)):
    return TOKENIZER.decode(trajectory.ids[flags])


def test_ten_turns_are_one_segment_whose_tokens_are_computed_once(replica):
    replica.prefilled = replica.decoded = 0
    trajectory, seen = play_one(replica, "talk", 10)
    assert trajectory.segment_starts == [0]
    assert text_of(trajectory, trajectory.mask) == "one two<|im_end|>" * 10
    assert replica.prefilled + replica.decoded == len(trajectory.ids) - 1
    assert seen[-1][1]["usage"]["total_tokens"] == len(trajectory.ids)
    assert len({body["id"] for _, body in seen}) == 10


def test_stop_strings_limits_choices_and_streams(replica):
    hello = {"messages": [{"role": "developer", "content": [{"type": "text", "text": "Hi"}]}], "model": "any"}
    options = [
        {"stop": " t"},
        {"max_completion_tokens": 2, "logprobs": True},
        {"n": 2, "temperature": 0, "user": "unknown fields are ignored"},
        {"stream": True, "stream_options": {"include_usage": True}, "tools": TOOLS, "messages": [user("Go")]},
    ]
    trajectory, seen = play_one(replica, "send", [hello | each for each in options])
    stopped, cut, both, stream = (body for _, body in seen[:4])
    summary = [
        (each["message"]["content"], each["finish_reason"]) for each in stopped["choices"] + cut["choices"]
    ]
    assert summary == [("one", "stop"), ("on", "length")]
    assert [each["token"] for each in cut["choices"][0]["logprobs"]["content"]] == ["o", "n"]
    assert ([each["index"] for each in both["choices"]], both["model"]) == ([0, 1], "any")
    *events, done, _ = (each.removeprefix("data: ") for each in stream.split("\n\n"))
    message, end, usage = map(json.loads, events)
    [call] = message["choices"][0]["delta"]["tool_calls"]
    assert (call["index"], call["function"]) == (0, {"name": "twice", "arguments": '{"x": 0}'})
    assert (end["choices"][0]["finish_reason"], usage["usage"]["completion_tokens"]) == ("tool_calls", 2)
    assert done == "[DONE]"
    assert trajectory.mask.sum() == 5 + 2 + 16 + 2 + 8
    assert len(trajectory.segment_starts) == 6
    assert not trajectory.is_truncated


def test_an_echoed_call_extends_its_exchange_with_the_sampled_token(replica):
    trajectory, _ = play_one(replica, "call_tool")
    assert (
        text_of(trajectory) == f"twice;u:Go<|im_end|>\na:{CALL}<|im_end|>\nt:4<|im_end|>\na:one two<|im_end|>"
    )
    assert PIECES.index(CALL) in trajectory.ids
    assert [each["role"] for each in trajectory.messages] == ["assistant", "tool", "assistant"]
    assert (trajectory.calls, trajectory.messages[1]["name"]) == (1, "twice")


def test_dropped_reasoning_starts_a_segment(replica):
    kept, dropped = replica.play(rows_of(("think", True), ("think", False)))
    assert (len(kept.segment_starts), len(dropped.segment_starts)) == (1, 2)
    assert text_of(dropped, slice(dropped.segment_starts[1], None)).startswith(
        "u:Think<|im_end|>\na:yes<|im_end|>"
    )
    assert text_of(kept, kept.mask) == text_of(dropped, dropped.mask)
    assert kept.messages == dropped.messages


def test_bad_requests_are_refused_and_the_episodes_go_on(replica):
    assert [each.reward for each in replica.play(rows_of(["intrude"], ["lend_key"]))] == [1, 1]
    seen = json.loads(Path("0.json").read_text())
    assert [status for status, _ in seen] == [401, 401, 404, 413, 413, 400, 400, 400, 400, 200]
    assert all({"message", "type", "code"} <= body["error"].keys() for _, body in seen[:-1])
    assert [status for status, _ in play_one(replica, "use_old_key")[1]] == [401, 200]
    image = {"role": "user", "content": [{"type": "image_url"}]}
    hello = {"messages": [user("Hi")]}
    bodies = [{}, {"messages": []}, {"messages": [image]}, {"messages": [{"role": "king"}]}]
    bodies += [hello | each for each in ({"max_tokens": 0}, {"stop": [""]}, {"tools": [{}]}, {"n": 129})]
    bodies.append(hello | {"chat_template_kwargs": {"tokenize": True}})
    trajectory, seen = play_one(replica, "send", bodies)
    assert [status for status, _ in seen] == [400] * len(bodies) + [200]
    assert (trajectory.reward, trajectory.segment_starts) == (1, [0])


def test_a_full_context_has_the_apis_error(replica):
    trajectory, seen = play_one(replica, "send", [{"messages": [user("x" * size)]} for size in (400, 10**6)])
    assert [body["error"]["code"] for _, body in seen[:2]] == ["context_length_exceeded"] * 2
    assert "maximum context length is 400 tokens" in seen[0][1]["error"]["message"]
    assert trajectory.is_truncated
    trajectory, seen = play_one(replica, "talk", 100)
    assert seen[-2][1]["choices"][0]["finish_reason"] == "length"
    assert "max_new_tokens=100" in seen[-1][1]["error"]["message"]
    assert (trajectory.mask.sum(), trajectory.reward, trajectory.is_truncated) == (100, 1, True)


def test_no_order_of_arrival_changes_the_segments_or_which_episode_is_too_long(replica, capsys):
    *fitting, too_long = replica.play(rows_of(*[("scatter", 16)] * 3, ("scatter", 17)))
    assert all(np.array_equal(each.ids, fitting[0].ids) for each in fitting)
    assert (len(fitting[0].ids), fitting[0].mask.sum()) == (16 * 37 + 6, 17 * 8)
    assert (too_long.is_dropped, too_long.mask.any()) == (True, False)
    assert "agent.max_tokens=600" in capsys.readouterr().err


def test_a_group_shares_the_prompt_that_its_episodes_begin_with(replica):
    config = Config(max_prompt_length=100)
    episodes = replica.play(
        rows_of(("fail", "silent"), ("talk", 1), ("talk", 2), ("call_tool",), ["slow_talk"])
    )

    def shared(*members):
        group = Group("generate", 0, np.array([7], np.int32), [episodes[at] for at in members])
        return with_shared_prompt(group, config)

    same = shared(0, 1, 2)
    assert TOKENIZER.decode(same.prompt_ids) == "u:Say something<|im_end|>\na:"
    assert same.observed_prompt == [user("Say something")]
    assert [each.mask[0] for each in same.trajectories] == [False, True, True]
    partly = shared(1, 4)
    assert (TOKENIZER.decode(partly.prompt_ids), partly.observed_prompt) == ("u:", None)
    assert partly.trajectories[1].messages[0] == user("Hi")
    apart = shared(1, 3)
    assert (apart.prompt_ids, [each.segment_starts for each in apart.trajectories]) == ([7], [[0], [0]])


def test_a_slow_episode_holds_up_no_other(replica, tmp_path):
    last = {"messages": [user(f"Last, please '{tmp_path}/done'")]}
    bodies = [{"messages": [user("Hi")]}] * 5 + [last]
    waiting, _ = replica.play(rows_of(("wait_for_file", f"{tmp_path}/done"), ("send", bodies)))
    assert waiting.reward == 1


def test_more_blocking_clients_than_asyncio_has_threads_wait_for_the_next_round(replica):
    rows = rows_of(*[["talk_in_a_thread"]] * 33)
    begun = replica.play(rows, round_tokens=5)
    assert [each.mask.sum() for each in begun] == [5] * 33
    assert [each.reward for each in replica.play(rows, begun, round_tokens=5)] == [1] * 33


def test_a_retry_takes_over_its_reply_and_a_long_wait_sends_white_space(replica, monkeypatch):
    replica.decoded = 0
    trajectory, _ = play_one(replica, "give_up_and_ask_again")
    assert (text_of(trajectory, trajectory.mask), replica.decoded) == ("one two<|im_end|>", 8)
    monkeypatch.setattr(endpoint, "HEARTBEAT_SECONDS", 0.1)
    assert (
        play_one(replica, "send", [{"messages": [user("Slow")]}])[1][0][1]["usage"]["completion_tokens"] == 8
    )


def test_rounds_and_a_resume_sample_nothing_twice(replica):
    rows = rows_of(("talk", 3), ("scatter", 3))
    expected = replica.play(rows)
    with new_replica() as earlier:
        begun = earlier.play(rows, round_tokens=11)
    assert [(each.has_ended, each.mask.sum()) for each in begun] == [(False, 11), (False, 8 + 3 * 3)]
    [group] = read_groups(join_groups([Group("generate", 0, np.zeros(1, np.int32), begun)]))
    replica.decoded = 0
    talk, scatter = replica.play(rows, group.trajectories, round_tokens=11)
    assert (talk.has_ended, scatter.has_ended) == (False, True)
    replica.play(rows[:1], [talk], round_tokens=11)
    assert replica.decoded == 24 - 11 + 3 * 5
    assert [(text_of(each), each.messages) for each in (talk, scatter)] == [
        (text_of(each), each.messages) for each in expected
    ]


def test_with_a_kept_cache_rounds_compute_no_token_twice():
    with new_replica(keep_cache=True) as replica:
        played = replica.play(rows_of(("talk", 3)), round_tokens=5)
        while not played[0].has_ended:
            replica.play(rows_of(("talk", 3)), played, round_tokens=5)
    assert (replica.decoded, replica.prefilled) == (24, len(played[0].ids) - 25)


@pytest.mark.slow
def test_each_failure_is_blamed_on_its_own_episode(monkeypatch, capsys):
    monkeypatch.setattr(pool, "CANCEL_SECONDS", 1.0)
    causes = {
        "silent": "never got a reply",
        "raise": "the key was [its key]",
        "text": "not a finite number",
        "hang": "agent.timeout_seconds",
        "block": "agent.timeout_seconds",
        "crash": "ended with status 3",
    }
    with new_replica(timeout_seconds=1.5) as replica:
        *failed, innocent = replica.play(rows_of(*(("fail", how) for how in causes), ["slow_talk"]))
        assert replica.decoded == 7 * 8  # Episodes that were started again got their earlier replies.
    assert [cause for cause, each in zip(causes.values(), failed) if cause not in each.reward] == []
    assert [each.problems for each in failed] == [["failed"]] * 3 + [["timed_out"]] * 2 + [["failed"]]
    assert [each.mask.sum() for each in failed] == [0, 8, 8, 8, 8, 8]
    assert (innocent.reward, innocent.mask.sum()) == (1, 16)
    assert "sk-" not in capsys.readouterr().err


def test_without_an_error_score_a_failure_ends_the_run():
    with (
        new_replica(error_score=None) as replica,
        pytest.raises(UserError, match=r"agent play failed.*error_score"),
    ):
        replica.play(rows_of(("fail", "raise")))
