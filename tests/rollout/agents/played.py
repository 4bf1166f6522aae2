"""Agents for test_host.py. A row names one, and it leaves what it saw in a file."""

import asyncio
import contextlib
import json
import os
import random
import time
import urllib.request
from pathlib import Path

import aiohttp

TOOLS = [{"type": "function", "function": {"name": "twice", "parameters": {"type": "object"}}}]
KEYS = {}


def user(text):
    return {"role": "user", "content": text}


class Client:
    def __init__(self, session, base_url, api_key):
        self.session, self.base_url, self.api_key = session, base_url, api_key
        self.seen = []

    async def post(self, body, key=None, path="chat/completions", **options):
        body = json.dumps(body) if isinstance(body, dict) else body
        headers = {"Authorization": f"Bearer {key or self.api_key}"}
        async with self.session.post(
            f"{self.base_url}/{path}", data=body, headers=headers, **options
        ) as reply:
            text = await reply.text()
            self.seen.append([reply.status, text if "data: " in text else json.loads(text)])
            return self.seen[-1][1]

    async def ask(self, *messages, **options):
        reply = await self.post({"messages": messages, **options})
        return reply["choices"][0]["message"] if "choices" in reply else None


async def play(base_url, api_key, name, log, argument=None):
    async with aiohttp.ClientSession() as session:
        client = Client(session, base_url, api_key)
        result = await globals()[name](client, *([] if argument is None else [argument]))
    Path(log).write_text(json.dumps(client.seen))
    return result


async def talk(client, turns=2):
    messages = [user("Say something")]
    while len(messages) < 2 * turns and (reply := await client.ask(*messages)):
        messages += [reply, user("More, please")]
    return 1


async def send(client, bodies):
    for body in bodies:
        await client.post(body)
    return await talk(client, 1)


async def lend_key(client):
    KEYS["lent"] = client.api_key
    await talk(client)
    while "used" not in KEYS:
        await asyncio.sleep(0.01)
    KEYS["ended"] = client
    return 1


async def intrude(client):
    while "lent" not in KEYS:
        await asyncio.sleep(0.01)
    good = {"messages": [user("Hi")]}
    await client.post(good, key="sk-wrong")
    await client.post(good, key=KEYS["lent"])
    KEYS["used"] = True
    await client.post(good, path="embeddings")

    async def pieces():
        for _ in range(17):
            yield b" " * 2**20

    await client.post(b" " * (2**24 + 1))
    await client.post(pieces())
    for body in (b"{", b"\xff", b"[" * 10**5, b'{"messages": [{"role": "user", "content": "\\ud800"}]}'):
        await client.post(body)
    return await talk(client, 1)


async def use_old_key(client):
    old = Client(client.session, KEYS["ended"].base_url, KEYS["ended"].api_key)
    old.seen = client.seen
    await old.ask(user("Hi"))
    return await talk(client, 1)


async def call_tool(client):
    reply = await client.ask(user("Go"), tools=TOOLS)
    [call] = reply["tool_calls"]
    call["id"] = "renamed"
    call["function"]["arguments"] = call["function"]["arguments"].replace(" ", "")
    await client.ask(
        user("Go"), reply, {"role": "tool", "tool_call_id": "renamed", "content": "4"}, tools=TOOLS
    )
    return 1


async def think(client, keeps_thought):
    reply = await client.ask(user("Think"))
    await client.ask(
        user("Think"), reply if keeps_thought else reply | {"reasoning_content": None}, user("On")
    )
    return 1


async def scatter(client, count):
    async def later(number):
        await asyncio.sleep(random.SystemRandom().random() / 20)
        await client.ask(user("Hi"), first, user(f"Part {number}"))

    first = await client.ask(user("Hi"))
    await asyncio.gather(*map(later, range(count)))
    return 1


async def give_up_and_ask_again(client):
    with contextlib.suppress(TimeoutError):
        await client.post({"messages": [user("Slow")]}, timeout=aiohttp.ClientTimeout(0.2))
    await asyncio.sleep(0.05)
    await client.ask(user("Slow"))
    return 1


async def wait_for_file(client, path):
    await talk(client, 1)
    while not os.path.exists(path):
        await asyncio.sleep(0.01)
    return 1


async def talk_in_a_thread(client):
    body = json.dumps({"messages": [user("Hi")]}).encode()
    headers = {"Authorization": f"Bearer {client.api_key}"}
    request = urllib.request.Request(f"{client.base_url}/chat/completions", body, headers)
    await asyncio.to_thread(lambda: urllib.request.urlopen(request).read())
    return 1


async def fail(client, how):
    if how == "silent":
        return 1
    await talk(client, 1)
    if how == "raise":
        raise ValueError(f"the key was {client.api_key}")
    if how == "hang":
        while True:
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(1000)
    if how in ("block", "crash"):

        async def inner():
            time.sleep(1000) if how == "block" else os._exit(3)

        await asyncio.create_task(inner())
    return "good"


async def slow_talk(client):
    first = await client.ask(user("Hi"))
    await asyncio.sleep(0.2)
    await client.ask(user("Hi"), first, user("On"))
    return 1
