"""Writes configuration.md from the docstrings in real_hpc/core/config.py."""

import ast
import dataclasses
import inspect
import itertools
import json
from collections.abc import Iterator
from pathlib import Path

from real_hpc.core import config

INTRODUCTION = """\
# Configuration

Settings are [Hydra](https://hydra.cc) overrides of the form `key=value`.

```bash
real-hpc --cfg job algorithm=grpo model@actor=qwen3_8b algorithm.group_size=16 optimizer.lr=2e-6
real-hpc --help
```

The first command prints every setting and runs nothing. `algorithm=grpo` chooses a preset, which sets
`algorithm.kl_coef` to 0.04 and `algorithm.group_size` to 8, and the override raises the group size to 16.
`real-hpc run` takes the same overrides. The second command lists the presets of each group.

| Group | Chooses |
| --- | --- |
| `experiment=` | A whole experiment. `demo` applies when you name no algorithm, model, reward or data. |
| `algorithm=` | The [algorithm](algorithms.md), and its defaults for `algorithm.*`. |
| `model@actor=` | A model. `model@reference=`, `model@critic=` and `model@reward=` choose the others. |
| `data=` | `rows` from a file, or `synthetic` random tokens, at full length unless `lengths.*` is set. |
| `cluster=` | This machine, or [Slurm](slurm.md). |
| `plan=` | The [search or a baseline](planning.md). |

A preset replaces some of the defaults below. Each heading is the prefix of its keys, so `lr` under
"optimizer" is `optimizer.lr`.
"""
SECTIONS = {
    "": config.Config,
    "actor, reference, critic and reward": config.ModelConfig,
    "reward": config.RewardConfig,
    "algorithm": config.AlgorithmConfig,
    "data": config.DataConfig,
    "lengths": config.LengthsConfig,
    "generation": config.GenerationConfig,
    "tools": config.ToolsConfig,
    "agent": config.AgentConfig,
    "rollout": config.RolloutConfig,
    "optimizer": config.OptimizerConfig,
    "lora": config.LoraConfig,
    "cluster": config.ClusterConfig,
    "cluster.profile, cluster.search and cluster.execute": config.JobConfig,
    "cluster.hardware": config.HardwareConfig,
    "plan": config.PlanConfig,
    "profile": config.ProfileConfig,
    "checkpoint": config.CheckpointConfig,
    "evaluation": config.EvaluationConfig,
    "export": config.ExportConfig,
    "logging": config.LoggingConfig,
    "runtime": config.RuntimeConfig,
}


def rows(schema: type) -> Iterator[str]:
    defaults = dataclasses.asdict(schema())
    for field, text in itertools.pairwise(ast.parse(inspect.getsource(schema)).body[0].body):
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr):
            default = defaults[field.target.id]
            shown = "" if default in (None, {}) else f"`{json.dumps(default).strip(chr(34))}`"
            yield f"| `{field.target.id}` | {shown} | {text.value.value} |\n"


def page() -> str:
    header = "| Key | Default | Meaning |\n| --- | --- | --- |\n"
    sections = (
        f"\n## {title or 'Top level'}\n\n{header}{''.join(rows(schema))}"
        for title, schema in SECTIONS.items()
    )
    return INTRODUCTION + "".join(sections)


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page())
