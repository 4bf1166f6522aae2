"""A 135M model learns to multiply with a calculator: python -m real_hpc.examples.calculator [OVERRIDES]

A short SFT shows it the form of a call, but in only a third of the chats. In the others the reply is just the
product, which it can only guess at. GRPO then teaches it to call the tool every time.
"""

import json
import random
import shlex
import sys
from pathlib import Path

import real_hpc


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a * b


def correct(completions, answer, **kwargs):
    return [float(turns[-1]["content"].strip() == truth) for turns, truth in zip(completions, answer)]


def example(a: int, b: int, uses_tool: bool) -> dict:
    call = {"type": "function", "function": {"name": "multiply", "arguments": {"a": a, "b": b}}}
    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": str(a * b)}] * uses_tool
    turns.append({"role": "assistant", "content": str(a * b)})
    return {"prompt": f"What is {a} times {b}?", "completion": turns, "answer": str(a * b)}


def main(overrides: str) -> None:
    pairs = random.Random(0).sample([(a, b) for a in range(100, 1000) for b in range(100, 1000)], 256)
    rows = [json.dumps(example(a, b, at % 3 == 0)) + "\n" for at, (a, b) in enumerate(pairs)]
    for name, part in {"sft": rows[:120], "train": rows[120:192], "test": rows[192:]}.items():
        Path(f"calculator_{name}.jsonl").write_text("".join(part))
    both = f"""actor.path=HuggingFaceTB/SmolLM2-135M-Instruct data.chat_template=hermes context_length=384
        plan=symmetric "tools.functions='{__file__}:multiply'" """
    taught = real_hpc.run(f"""{both} algorithm=sft data.path=calculator_sft.jsonl data.train_on=assistant
        batch_size=6 optimizer.lr=1e-4 {overrides}""")
    trained = real_hpc.run(f"""{both} algorithm=grpo algorithm.group_size=8 algorithm.kl_coef=0 batch_size=4
        data.path=calculator_train.jsonl data.eval_path=calculator_test.jsonl iterations=6 optimizer.lr=2e-5
        generation.max_new_tokens=80 tools.max_turns=1 evaluation.at_start=true evaluation.responses=1
        {overrides} "actor.path='{taught.model}'" "reward.function='{__file__}:correct'" """)
    before, *_, after = trained.evaluations
    print(f"Held-out reward: {before['reward']:.2f} before GRPO, {after['reward']:.2f} after")


if __name__ == "__main__":
    main(shlex.join(sys.argv[1:]))
