"""A group reaches the reward's functions as soon as it ends, and never with a guessed iteration."""

import contextlib
import json
import socket
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from real_hpc.core.trajectory import Group, Trajectory
from real_hpc.parallel.layout import Layout
from real_hpc.rollout.early_scoring import EarlyReceiver, EarlySender
from real_hpc.rollout.rounds import Round, ScoringOrder
from real_hpc.runtime.post import Mailbox, deliver
from tests.support.runs import call, metrics_of, run, tiny
from tests.support.scripted import FINAL, save_scripted_model

# The second row's responses end only after the first row's group has been scored.
WAITING = '''
import asyncio, os

class Task:
    async def reset(self, waits):
        self.waits = waits

    async def look(self):
        """Looks."""

    async def get_reward(self):
        while self.waits and not os.path.exists("scored"):
            await asyncio.sleep(0.01)
        return 0.0

def f(completions):
    open("scored", "w").close()
    return [float(len(completions))] * len(completions)
'''


@pytest.mark.slow
def test_a_group_from_two_replicas_is_scored_on_a_third_rank_while_another_is_unfinished(tmp_path):
    Path("mine.py").write_text(WAITING)
    rows = [{"prompt": [{"role": "user", "content": "Go."}], "waits": waits} for waits in (False, True)]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    save_scripted_model("actor", FINAL + "!", "qwen2_5")
    settings = "algorithm=generate algorithm.group_size=3 actor.path=actor data.path=rows.jsonl batch_size=2"
    settings += " context_length=2000 generation.max_new_tokens=8 logging.tensorboard=false reward.workers=1"
    settings += " tools.environment=mine.py:Task tools.trial=false tools.workers=1 tools.timeout_seconds=40"
    settings += " reward.function=mine.py:f reward.trial=false"
    calls = {"actor_generate": call(0, dp=2), "reward_infer": call(2)}
    folder = run(tmp_path / "run", settings.split(), calls=calls, ranks=3)
    assert metrics_of(folder, "reward") == [3] and metrics_of(folder, "seconds_per_score")[0] > 0


# The first batch gets its scores only once a group of the second has reached the function.
AHEAD = """
import asyncio
seen = set()

async def f(completion_ids, trainer_state):
    seen.add(trainer_state.global_step)
    while len(seen) < 2:
        await asyncio.sleep(0.01)
    return [float(sum(ids) % 2) for ids in completion_ids]
"""


@pytest.mark.slow
def test_a_queued_group_is_scored_before_its_iteration_begins(assets, tmp_path):
    Path("ahead.py").write_text(AHEAD)
    settings = "reward.path=null reward.function=ahead.py:f reward.trial=false reward.workers=1 iterations=2"
    settings += " reward.timeout_seconds=40 rollout.staleness=1 rollout.round_tokens=4 algorithm.kl_coef=0"
    folder = run(tmp_path / "run", [*tiny(assets, "grpo"), *settings.split(), "algorithm.group_size=2"])
    assert len(metrics_of(folder, "reward")) == 2


@given(
    last_rounds=st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2)), min_size=1, max_size=9),
    size=st.integers(1, 4),
    has_rounds=st.booleans(),
    chance=st.randoms(),
)
def test_each_queued_group_begins_once_in_its_last_round_with_the_iteration_that_trains_it(
    last_rounds, size, has_rounds, chance
):
    """A group has two responses on two replicas. `last_rounds` gives the rounds in which they end."""
    last_rounds = [pair if has_rounds else (0, 0) for pair in last_rounds]
    begun = []
    receiver = EarlyReceiver(lambda group, _, iteration: begun.append((group.position, iteration)))
    post = SimpleNamespace(send=lambda rank, message: receiver.receive(message), flush=lambda: None)
    sender = EarlySender("sample", True, has_rounds, Layout(), post)
    unfinished, ready = list(range(len(last_rounds))), []
    for number in range(3):
        scored_in = [1 + (len(ready) + place) // size for place in range(len(unfinished))]
        current = Round(1, positions=unfinished, scoring_orders=[ScoringOrder(unfinished, scored_in)])
        parts = [
            Group("sample", position, np.zeros(1, np.int32), [Trajectory()], members=[member])
            for position in unfinished
            for member in range(2)
        ]
        chance.shuffle(parts)
        for part in parts:
            if last_rounds[part.position][part.members[0]] == number:
                sender.send(current, part, 2)
        finished = [position for position in unfinished if max(last_rounds[position]) == number]
        if not has_rounds:
            assert len(begun) == len(last_rounds)
        sender.end_round(current, finished, parts)
        ready += finished
        unfinished = [position for position in unfinished if position not in finished]
        assert sorted(begun) == sorted((at, 1 + place // size) for place, at in enumerate(ready))


def test_a_mailbox_reads_only_whole_messages_with_its_password_and_a_silent_client_blocks_nobody():
    received = []
    with Mailbox("127.0.0.1", received.append) as mailbox:
        address = mailbox.server_address
        with socket.create_connection(address), socket.create_connection(address) as cut_short:
            cut_short.sendall(mailbox.password.encode() + (9).to_bytes(8) + b"half")
            cut_short.shutdown(socket.SHUT_WR)
            cut_short.recv(1)
            with contextlib.suppress(ConnectionResetError):
                deliver(*address, "0" * len(mailbox.password), b"a stranger's")
            deliver(*address, mailbox.password, b"x" * 10**6)
    assert received == [b"x" * 10**6]
