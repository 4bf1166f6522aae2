"""Measures what the agents' endpoint costs the rank that serves it, with a model that answers at once.

python -m benchmarks.agents

The server, the agents' processes, SmolLM2's tokenizer and the built-in engine's scheduler are real.
"""

import json
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

import aiohttp
import numpy as np
import torch
from transformers import AutoTokenizer

from benchmarks.common import print_table
from real_hpc.core.config import AgentConfig, Config, GenerationConfig
from real_hpc.core.limits import Paging
from real_hpc.core.trajectory import Group, Trajectory
from real_hpc.data.store import Row
from real_hpc.generation.builtin.scheduler import Scheduler
from real_hpc.generation.builtin.work import Decode, Prefill
from real_hpc.generation.host_caches import HostCaches
from real_hpc.generation.sampling import Sampling
from real_hpc.generation.stop_strings import StopStrings
from real_hpc.rollout.agents.host import Host
from real_hpc.rollout.agents.user_agent import agent_pool
from real_hpc.rollout.episodes import Episode, Sampler
from real_hpc.rollout.requests import Terms
from real_hpc.rollout.tools.chat_format import ChatFormat

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = ((512, 2), (1024, 2), (4096, 2), (256, 10))
"""Episodes at once, and the turns of each."""
PAGING = Paging(page_tokens=16, prefill_tokens=8192, burst_steps=1, pads_rows=False)


class ScriptedReplica:
    """A replica with everything but the model. `say` gives the tokens of the turn that follows a context."""

    def __init__(self, config: Config, tokenizer: Any, say: Callable[[list[int]], list[int]]) -> None:
        stop_tokens = (tokenizer.eos_token_id,)
        self.host = Host(config, agent_pool(config.agent), ChatFormat(tokenizer, stop_tokens))
        self.close = self.host.close
        self.prefilled = 0
        self.decoded = 0
        self._say = say
        self._keeps_cache = config.rollout.keep_cache
        self._kept = HostCaches(2**16, PAGING.page_tokens)
        self._settings = Sampling(
            config.generation.max_new_tokens or 0,
            stop_tokens=stop_tokens,
            stop_strings=StopStrings([], tokenizer.backend_tokenizer.decode),
            takes_replies=True,
        )

    def play(
        self, rows: list[dict[str, Any]], trajectories: Any = None, round_tokens: int | None = None
    ) -> Any:
        """Runs one round, and returns each row's trajectory."""
        trajectories = trajectories or [Trajectory(key) for key in range(len(rows))]
        group = Group("generate", 0, np.zeros(1, np.int32), trajectories)
        row = Row([0], [], 1, "", "", {})
        episodes = [Episode(each, group, row, cells, 0, "a row") for each, cells in zip(trajectories, rows)]
        sampler = Sampler(
            Terms(self._settings, 0, round_tokens, self._keeps_cache), len(episodes), lambda _: None
        )
        pages = 64 * len(rows)
        self._kept.memories = [torch.zeros(pages, 1)]
        scheduler = Scheduler(self._settings, PAGING, pages, kept=self._kept)
        scheduler.is_listening = True
        self.host.begin_round(episodes, sampler)
        while not scheduler.finished:
            for reply in sampler.collect_replies(scheduler.is_idle):
                scheduler.reply(*reply)
            self._step(scheduler)
            for output in scheduler.take_outputs():
                sampler.deliver(output)
        self.host.end_round({})
        return trajectories

    def _step(self, scheduler: Scheduler) -> None:
        for work in scheduler.schedule(0):
            if isinstance(work, Prefill):
                self.prefilled += work.tokens
            elif isinstance(work, Decode):
                self.prefilled += work.prefill.tokens if work.prefill else 0
                self.decoded += len(work.sequences)
                tokens = [
                    [self._say(each.tokens[: each.turn_start].tolist())[len(each.tokens) - each.turn_start]]
                    for each in work.sequences
                ]
                scheduler.record(0, tokens, [[-1.0]] * len(tokens))


async def talk(base_url: str, api_key: str, turns: int, number: int) -> float:
    messages = [{"role": "user", "content": f"Task {number}. " + "Please think about it. " * 20}]
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {api_key}"}) as session:
        for _ in range(turns):
            body = json.dumps({"model": "policy", "messages": messages})
            async with session.post(f"{base_url}/chat/completions", data=body) as response:
                messages.append((await response.json())["choices"][0]["message"])
            messages.append({"role": "user", "content": "That is not it, so please try again. " * 3})
    return 1.0


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    reply = [*tokenizer.encode("It may be this one."), tokenizer.eos_token_id]
    config = Config(agent=AgentConfig(f"{__file__}:talk"), generation=GenerationConfig(512))
    table = []
    with closing(ScriptedReplica(config, tokenizer, lambda _: reply)) as replica:
        replica.play([{"turns": 2, "number": 0}])  # This waits for the processes' imports.
        for episodes, turns in SIZES:
            replica.prefilled = 0
            began = time.process_time()
            played = replica.play([{"turns": turns, "number": number} for number in range(episodes)])
            seconds = time.process_time() - began
            assert all(each.reward == 1 for each in played)
            share = replica.prefilled / sum(len(each.ids) for each in played)
            milliseconds = 1000 * seconds / (episodes * turns)
            table.append([f"{episodes:,}", turns, f"{seconds:.2f}", f"{milliseconds:.2f}", f"{share:.2f}"])
    print_table(["Episodes", "Turns", "CPU seconds", "CPU ms per request", "Prefilled / all tokens"], table)


if __name__ == "__main__":
    main()
