"""Agents as people write them with three libraries. A row names one. No socket may leave loopback."""

import json
import os
import sys

import agents
import datasets
import verifiers
from openai import AsyncOpenAI

from real_hpc.examples import guessing_game, verifiers_adapter

agents.set_tracing_disabled(True)


def refuse_other_hosts(event, arguments):
    """It ends the process, because a library might swallow an exception."""
    address = {"socket.connect": arguments[1:2], "socket.getaddrinfo": [arguments]}.get(event)
    if address and isinstance(address[0], tuple) and address[0][0] not in ("127.0.0.1", b"127.0.0.1"):
        print(f"{event} left loopback for {address[0][0]}", file=sys.stderr, flush=True)
        os._exit(9)


sys.addaudithook(refuse_other_hosts)


async def with_openai(base_url, api_key):
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        messages = [{"role": "user", "content": "Hi"}]
        [model] = (await client.models.list()).data
        reply = await client.chat.completions.create(
            model=model.id, messages=messages, max_tokens=6, temperature=0
        )
        messages += [reply.choices[0].message, {"role": "user", "content": "On"}]
        stream = await client.chat.completions.create(
            model="any", messages=messages, max_tokens=6, stream=True
        )
        return sum([len(chunk.choices[0].delta.content or "") async for chunk in stream])


def calculator(name):
    def tool(x: int) -> int:
        return 2 * x

    return agents.function_tool(tool, name_override=name)


async def with_openai_agents(base_url, api_key):
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        agent = agents.Agent(
            name="Counter",
            instructions="Count.",
            tools=[calculator(name) for name in ("twice", "invert", "add", "zip")],
            model=agents.OpenAIChatCompletionsModel("any", client),
            model_settings=agents.ModelSettings(max_tokens=4),
        )
        return len((await agents.Runner.run(agent, "Go", max_turns=30)).new_items)


class Echo(verifiers.MultiTurnEnv):
    async def env_response(self, messages, state, **kwargs):
        return [verifiers.UserMessage(content="Again")]


def load_environment():
    """`verifiers` finds this by the module's name."""

    def letters(completion, **kwargs):
        return float(sum(len(message.content or "") for message in completion))

    rows = datasets.Dataset.from_list([{"question": "Echo", "answer": ""}])
    rubric = verifiers.Rubric(funcs=[letters])
    return Echo(dataset=rows, rubric=rubric, max_turns=2, sampling_args={"max_tokens": 5})


async def play(base_url, api_key, library, **row):
    if library == "verifiers":
        [example] = verifiers_adapter.load_environment("libraries").get_dataset()
        return await verifiers_adapter.play(base_url, api_key, "libraries", json.dumps(example))
    if library == "game":
        return await guessing_game.play(base_url, api_key, "Guess", 2)
    return await globals()[f"with_{library}"](base_url, api_key)
