"""What is wrong with an agent is said before queueing, and its failures follow reward.error_score."""

import re

import pytest

from real_hpc.core.errors import UserError
from real_hpc.core.files import read_lines
from tests.support.plain_tools import save_tool_assets
from tests.support.runs import metrics_of, prepare, run

SOURCE = """
import json, random, urllib.request, asyncio

def plain(base_url, api_key): pass
async def keyless(base_url): pass
async def needy(base_url, api_key, level): pass

async def play(base_url, api_key, seed):
    task = random.randrange(1000)
    play.count = getattr(play, "count", 0) + 1
    print("key:", api_key, file=open("keys", "a"))
    if (count := play.count) == 1:
        return 1
    body = json.dumps({"messages": [{"role": "user", "content": str(task)}], "max_tokens": 3}).encode()
    headers = {"Authorization": f"Bearer {api_key}"}
    request = urllib.request.Request(f"{base_url}/chat/completions", body, headers)
    await asyncio.to_thread(urllib.request.urlopen, request)
    if count == 2:
        raise ValueError(api_key)

async def chat(base_url, api_key):
    body = json.dumps({"messages": [{"role": "user", "content": "Go"}], "max_tokens": 3}).encode()
    headers = {"Authorization": f"Bearer {api_key}"}
    request = urllib.request.Request(f"{base_url}/chat/completions", body, headers)
    await asyncio.to_thread(urllib.request.urlopen, request)

def judge(prompts, completions):
    return [1.0 if prompt[0]["content"].isdigit() and each[-1]["role"] == "assistant" else 0.5
            for prompt, each in zip(prompts, completions)]
"""


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    root = save_tool_assets(tmp_path_factory.mktemp("agent_assets"))
    (root / "mine.py").write_text(SOURCE)
    common = f"""algorithm=grpo actor.path={root}/actor algorithm.group_size=3 batch_size=2 context_length=64
        iterations=1 agent.function={root}/mine.py:play logging.tensorboard=false"""
    return lambda more: f"{common} {more.format(f=root / 'mine.py')}".split()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("agent.function={f}:plain", "must be async"),
        ("agent.function={f}:keyless", "must take base_url and api_key"),
        ("agent.function={f}:needy", "takes 'level', which is not one of"),
        ("agent.function={f}:pley", "agent.function: .*Did you mean"),
        ("algorithm=sft", "generates nothing"),
        ("generation.ignore_eos=true", "needs turns that end"),
        ("agent.max_tokens=32", "less than context_length"),
        ("data.retire_above=0.9", "every task is a new one"),
        ("iterations=null", "the agent gives the tasks"),
    ],
)
def test_it_is_refused(settings, overrides, message, tmp_path):
    with pytest.raises(UserError, match=message):
        prepare(tmp_path / "run", settings(overrides))


@pytest.mark.slow
def test_failures_get_the_error_score_and_the_rest_go_to_the_reward_function(settings, tmp_path):
    more = "algorithm=ppo reward.function={f}:judge reward.error_score=-2 reward.workers=1 agent.workers=1"
    more += " algorithm.minibatches=1"
    folder = run(tmp_path / "run", settings(more))
    samples = list(read_lines(folder.samples))
    assert [each["reward"] for each in samples] == [-2, -2, 1, 1, 1, 1]
    assert [each["scores"]["judge"] for each in samples] == [None, None, 1, 1, 1, 1]
    assert metrics_of(folder, "reward_errors") == metrics_of(folder, "tools/failed") == [2]
    assert len({str(each["prompt"]) for each in samples}) == 2  # A group's episodes draw the same task.
    [keys] = tmp_path.rglob("keys")
    secrets = re.findall(rb"sk-\w+", keys.read_bytes())
    assert len(set(secrets)) == 6
    stored = b"".join(path.read_bytes() for path in folder.path.rglob("*") if path.is_file() and path != keys)
    assert not any(secret in stored for secret in secrets)


@pytest.mark.slow
def test_distillation_needs_no_reward_from_the_agent(settings, tmp_path):
    more = "algorithm=distill agent.function={f}:chat agent.workers=1 algorithm.minibatches=1"
    overrides = settings(more)
    actor = next(each for each in overrides if each.startswith("actor.path=")).partition("=")[2]
    teacher = [f"reference.path={actor}", "+reference.config.rms_norm_eps=1.0"]
    folder = run(tmp_path / "run", [*overrides, *teacher])
    assert metrics_of(folder, "reward_unscored") == [6] and metrics_of(folder, "grad_norm")[0] > 0
