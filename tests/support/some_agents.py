"""A deterministic agent whose requests arrive in a new order in every run, and a reward for it."""

import asyncio
import json
import random

import aiohttp

TWICE = {"name": "twice", "parameters": {"type": "object", "properties": {"x": {"type": "integer"}}}}


def user(text):
    return {"role": "user", "content": text}


async def chat(ask):
    messages = [{"role": "system", "content": "Be brief"}, user("Hi")]
    for turn in range(3):
        messages.append(await ask(messages, max_tokens=6, stop=["a", "B"]))
        messages.append(user(f"{turn}<|im_end|>"))
    return messages[2]["content"]


async def use_tools(ask):
    messages = [user("Go")]
    for _ in range(3):
        reply = await ask(messages, max_tokens=5, tools=[{"type": "function", "function": TWICE}])
        answers = [
            {"role": "tool", "tool_call_id": call["id"], "content": call["function"]["arguments"][-3:]}
            for call in reply.get("tool_calls", [])
        ]
        messages += [reply, *(answers or [user("On")])]
    return "." * len(messages)


async def summarize(ask):
    summary = (await ask([user("A long story to sum up")], max_tokens=4))["content"]
    messages = [user(summary[:40])]
    messages += [await ask(messages, max_tokens=4), user("So?")]
    return (await ask(messages, max_tokens=4))["content"]


async def branch(ask):
    first = await ask([user("Plan")], max_tokens=4)
    forks = [ask([user("Plan"), first, user(side)], max_tokens=4) for side in ("Left", "Right")]
    helpers = [ask([user("Help")], max_tokens=4, seed=seed) for seed in (0, 1)]
    replies = await asyncio.gather(*forks, *helpers)
    return replies[1]["content"] + replies[2]["content"]


async def episode(ask, number):
    text = await (chat, use_tools, summarize, branch)[number % 4](ask)
    return float(sum(text.encode()) % 7)


async def play(base_url, api_key, number, **row):
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {api_key}"}) as session:

        async def ask(messages, **options):
            await asyncio.sleep(random.SystemRandom().random() / 25)
            body = json.dumps({"messages": messages, "temperature": 0, **options})
            async with session.post(f"{base_url}/chat/completions", data=body) as response:
                assert response.status == 200, await response.text()
                return (await response.json())["choices"][0]["message"]

        return {"score": await episode(ask, number), "kind": number % 4}


def replies(completions):
    return [sum(message["role"] == "assistant" for message in each) / 10 for each in completions]
