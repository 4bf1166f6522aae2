"""The ported scripts are sound configs, and the page on verl names only settings that exist."""

import re

import pytest

from real_hpc.algorithms import build_graph
from real_hpc.core.bounds import settings_of
from real_hpc.core.config import Config
from real_hpc.launchers.peer_keys import our_name_for
from real_hpc.launchers.preflight.settings import resolve_defaults, resolve_lengths
from tests.support.runs import ROOT, compose

# The scripts' train_batch_size, ppo_mini_batch_size, rollout.n, and prompt and response lengths.
SCRIPTS = {
    "verl_grpo_qwen3_8b": ("Qwen/Qwen3-8B", 1024, 256, 5, 1024, 2048),
    "verl_ppo_qwen3_8b": ("Qwen/Qwen3-8B", 1024, 256, 1, 1024, 2048),
    "verl_grpo_qwen3_30b_a3b": ("Qwen/Qwen3-30B-A3B-Base", 512, 16, 8, 2048, 8192),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_ported_script_has_its_sizes(name):
    [point] = compose([f"experiment={name}", "cluster=dgx_h100"])
    config = point.config
    resolve_defaults(config, needs_devices=False)
    graph = build_graph(config)
    resolve_lengths(config, graph)
    train = graph.calls["actor_train"]
    sizes = config.batch_size, config.batch_size / train.minibatches, train.responses
    lengths = config.max_prompt_length, config.generation.max_new_tokens
    assert (config.actor.path, *sizes, *lengths) == SCRIPTS[name]
    assert config.actor.architecture and not config.actor.config
    assert ("critic" in graph.trainers) == ("ppo" in name)


def test_the_page_maps_verls_settings_to_ours_that_exist():
    tables = (ROOT / "docs/from-verl.md").read_text().partition("## Settings")[2]
    right_cells = " ".join(re.findall(r"^\|.*\|(.*)\|$", tables, re.MULTILINE))
    named = set(re.findall(r"`([a-z]+\.[a-z_0-9]+)[`=]", right_cells))
    assert len(named) > 40 and named - {key for key, _, _ in settings_of(Config())} == set()


def test_each_of_verls_keys_on_the_page_is_answered_with_ours():
    tables = (ROOT / "docs/from-verl.md").read_text().partition("## Settings")[2]
    left_cells = " ".join(re.findall(r"^\|(.*)\|.*\|$", tables, re.MULTILINE))
    keys = []
    for key in re.findall(r"`(\w*\.[\w.]+)[`=]", left_cells):
        keys.append(keys[-1].rpartition(".")[0] + key if key.startswith(".") else key)
    unanswered = {key for key in keys if not our_name_for(f"actor_rollout_ref.{key}")}
    assert len(keys) > 60 and unanswered == {"algorithm.gamma"}  # We spell this one as verl does.
