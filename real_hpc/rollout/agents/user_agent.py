"""Calls a user's agent for one episode, and checks its result. All but `agent_pool` runs in a worker."""

import asyncio
import inspect
import math
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from real_hpc.core.config import AgentConfig
from real_hpc.core.errors import UserError
from real_hpc.core.processes import allow_most_open_files
from real_hpc.rewards.signatures import checked_score, details_of, with_lowered_names
from real_hpc.user_code.draws import WithOwnDraws, seed_modules
from real_hpc.user_code.loading import is_async, load_name, split_reference
from real_hpc.user_code.pool import ProcessPool

LOOPBACK = "127.0.0.1"
MOST_THREADS = 1024
"""An agent with a blocking client waits for the model in a thread, and asyncio allows at most 32."""
_FORM = "async def name(base_url, api_key, **row)"


def agent_pool(settings: AgentConfig) -> ProcessPool:
    """Its calls have no time limit, because an episode's waits for the model must not count."""
    return ProcessPool(
        f"{__name__}:load_functions",
        settings.function,
        workers=settings.workers,
        concurrency=2**31,
        timeout_seconds=math.inf,
    )


class _Agent:
    def __init__(self, reference: str) -> None:
        source, name = split_reference(reference)
        if not name:
            raise UserError(f"it takes file.py:name or module:name, not {reference}")
        self._function = load_name(source, name)
        if not (callable(self._function) and is_async(self._function)):
            raise UserError(f"{name} must be async, so that many episodes can run at once: {_FORM}")
        parameters = inspect.signature(self._function).parameters.values()
        named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        self._names = {each.name for each in named}
        self._takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters)
        if not (self._takes_any or {"base_url", "api_key"} <= self._names):
            raise UserError(f"{name} must take base_url and api_key: {_FORM}")
        required = [each.name for each in named if each.default is each.empty]
        self.description = {"concurrent": True, "required": required}
        self._starting = asyncio.Lock()

    async def __call__(self, request: dict[str, Any]) -> dict[str, Any]:
        # Making a client takes milliseconds. If thousands began in one go, their connections would time out.
        async with self._starting:
            await asyncio.sleep(0)
        offered = with_lowered_names(request["arguments"])
        if "seed" in self._names:
            offered.setdefault("seed", request["seed"])
        arguments = {name: value for name, value in offered.items() if self._takes_any or name in self._names}
        seed_modules(request["seed"])
        result = await WithOwnDraws(self._function(**arguments))
        reward = checked_score(result)
        if isinstance(reward, str):
            raise UserError(reward)
        return {"reward": reward, "details": dict(details_of(result))}


def load_functions(reference: str) -> list[_Agent]:
    allow_most_open_files()
    asyncio.get_event_loop().set_default_executor(ThreadPoolExecutor(MOST_THREADS))
    # A site's proxy must not get an episode's requests, or its key.
    exempt = [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), LOOPBACK]
    if exempt[0] != "*":
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(filter(None, exempt))
    return [_Agent(reference)]
