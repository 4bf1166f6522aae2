"""Checks that responses go on decoding while others wait for tools that sleep for random times.

python -m benchmarks.tools [--runs runs/tools]

All runs sample the same tokens. A ratio is the time with sleeps over the longer of the time without and the
slowest response's own time. That own time is its sleeps plus its sampled tokens, either at the batch's mean
time per step or at the pace of a response that runs alone. The second depends on what a row adds to a step,
and so is higher on a slower CPU.
"""

import argparse
import asyncio
import os
import random
import statistics
import time
from pathlib import Path
from typing import Any

SLEEP_VARIABLE = "BENCHMARK_SLEEP_SECONDS"
CALL = '<tool_call>{"name": "wait", "arguments": {}}</tool_call>'
ITERATIONS = 4
ENDS = 12
CALLS = 24
"""Of the model's 292 tokens, ENDS tokens end a turn, and CALLS tokens each spell a whole call."""
PLAIN = f"tools.functions={__file__}:wait"
CASES = {
    "A plain function": (PLAIN, (1 / 20, 1 / 7)),
    "An async environment": (f"tools.environment={__file__}:Async", (1 / 20,)),
    "A plain environment, pp=2": (
        f"tools.environment={__file__}:Plain cluster.devices_per_node=2 plan.pp=2",
        (1 / 20,),
    ),
}
"""Each mean sleep is a share of a batch's time without sleeps. At 1/20 the two bounds are about equal."""


def _draw() -> tuple[str, float]:
    """The output does not depend on the mean, so all runs sample the same tokens."""
    share = round(min(random.expovariate(1), 9), 2)
    return f"{share:.2f}", share * float(os.environ[SLEEP_VARIABLE])


class Plain:
    def reset(self) -> None:
        pass

    def wait(self) -> str:
        """Waits."""
        return wait()


class Async:
    def reset(self) -> None:
        pass

    async def wait(self) -> str:
        """Waits."""
        output, seconds = _draw()
        await asyncio.sleep(seconds)
        return output


def wait() -> str:
    """Waits."""
    output, seconds = _draw()
    time.sleep(seconds)
    return output


def save_model(folder: Path) -> None:
    """Saves a model with ten of SmolLM2-135M's layers, and random weights."""
    import torch
    import transformers

    from real_hpc.data.tokenizer_loading import byte_tokenizer

    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>"})
    tokenizer.add_tokens([f"<|end{number}|>" for number in range(ENDS - 2)], special_tokens=True)
    tokenizer.add_tokens([f"{number}{CALL}" for number in range(CALLS)])
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 10}
    sizes |= {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": len(tokenizer)}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    model.generation_config.eos_token_id = list(range(256, 256 + ENDS))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "prompts.jsonl").write_text("".join(f'{{"prompt": "{number}"}}\n' for number in range(16)))
    (folder / "template.jinja").write_text(
        "{% for tool in tools %}{{ tool.function.name }}{% endfor %}"
        "{% for m in messages %}{{ m.role[0] }}{{ m.content }}{% for call in m.tool_calls %}"
        "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}a{% endif %}"
    )


def generate(runs: Path, name: str, mean: float, overrides: str) -> tuple[list[float], list[list[Any]]]:
    """The seconds and the samples of each iteration but the first."""
    from benchmarks.common import run
    from real_hpc.core.files import read_lines

    model = runs / "model"
    os.environ[SLEEP_VARIABLE] = str(mean)
    settings = f"""algorithm=generate actor.path={model} data.path={model}/prompts.jsonl plan=symmetric
        data.chat_template={model}/template.jinja batch_size=4 algorithm.group_size=8 iterations={ITERATIONS}
        generation.max_new_tokens=256 tools.max_turns=4 cluster.devices_per_node=1 logging.samples=-1
        checkpoint.every=0 {overrides}"""
    folder = run(runs / name, *settings.split())
    lines = list(read_lines(folder.metrics))[1:]
    samples = list(read_lines(folder.samples))
    by_iteration = [[each for each in samples if each["iteration"] == line["iteration"]] for line in lines]
    return [line["seconds/actor_generate"] for line in lines], by_iteration


def sleeps_of(sample: dict[str, Any], *, at_once: bool) -> float:
    """A response's wait, in mean sleeps. A turn's functions run at once, and its methods in order."""
    turns: list[list[float]] = []
    for message in sample["messages"]:
        if message["role"] == "assistant":
            turns.append([0.0])
        else:
            turns[-1].append(float(message["content"]))
    return sum(map(max if at_once else sum, turns))


def token_seconds(runs: Path, name: str) -> float:
    """The seconds per sampled token of a response that has the engine to itself."""
    alone = f"{PLAIN} batch_size=1 algorithm.group_size=1 iterations=8"
    seconds, samples = generate(runs, name, 0, alone)
    return sum(seconds) / sum(sum(sample["loss_mask"]) for [sample] in samples)


def main() -> None:
    """Runs without sleeps come first and last. The faster of the two counts, so drift cannot flatter us."""
    from benchmarks.common import print_table

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path, default=Path("runs/tools"))
    runs = parser.parse_args().runs.absolute()
    save_model(runs / "model")
    per_token = token_seconds(runs, "alone-before")
    results = []
    rows = []
    for number, (name, (overrides, shares)) in enumerate(CASES.items()):
        before, samples = generate(runs, f"{number}-before", 0, overrides)
        means = [round(share * min(before), 2) for share in shares]
        timed = {mean: generate(runs, f"{number}-{mean}", mean, overrides) for mean in means}
        assert all(own == samples for _, own in timed.values())
        without = list(map(min, before, generate(runs, f"{number}-after", 0, overrides)[0]))
        results += [(name, mean, without, seconds, samples) for mean, (seconds, _) in timed.items()]
    per_token = min(per_token, token_seconds(runs, "alone-after"))
    for name, mean, without, seconds, samples in results:
        # Without sleeps, a batch takes as many steps as its longest response samples tokens.
        steps = [max(sum(each["loss_mask"]) for each in batch) for batch in samples]
        in_company = [total / count for total, count in zip(without, steps)]
        row = [name, mean, statistics.fmean(without), statistics.fmean(seconds)]
        for paces in (in_company, [per_token] * len(samples)):
            slowest = [
                max(
                    mean * sleeps_of(each, at_once="function" in name) + pace * sum(each["loss_mask"])
                    for each in batch
                )
                for batch, pace in zip(samples, paces)
            ]
            ratios = [own / max(bounds) for own, *bounds in zip(seconds, without, slowest)]
            row += [statistics.fmean(slowest), f"{statistics.fmean(ratios):.2f} ({max(ratios):.2f})"]
        rows.append(row)
    header = ["tool", "mean sleep, s", "without sleeps, s", "with sleeps, s"]
    ratio = "over the longer (worst)"
    print_table([*header, "slowest at the batch's pace, s", ratio, "slowest alone, s", ratio], rows)


if __name__ == "__main__":
    main()
