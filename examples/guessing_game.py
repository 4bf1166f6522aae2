"""A 135M model learns to play a game with user turns: python -m real_hpc.examples.guessing_game [OVERRIDES]

The secret is a number from 1 to 3, and the model has two guesses. It seldom names a number at first.
"""

import json
import shlex
import ssl
import sys
from pathlib import Path

from openai import AsyncOpenAI, DefaultAsyncHttpxClient

import real_hpc

CERTIFICATES = ssl.create_default_context()  # Each client would otherwise load them again.


async def play(base_url, api_key, prompt, secret, **row):
    http = DefaultAsyncHttpxClient(verify=CERTIFICATES)
    async with AsyncOpenAI(base_url=base_url, api_key=api_key, http_client=http) as client:
        messages = [{"role": "user", "content": prompt}]
        for _ in range(2):
            reply = await client.chat.completions.create(model="policy", messages=messages, max_tokens=3)
            text = reply.choices[0].message.content
            guess = next((int(digit) for digit in text if digit in "0123456789"), None)
            if guess is None or guess == secret:
                return float(guess == secret)
            hint = "Higher." if guess < secret else "Lower."
            messages += [{"role": "assistant", "content": text}, {"role": "user", "content": hint}]
    return 0.0


def main(overrides: str) -> None:
    verbs = {
        "train": ["Guess", "Find", "Name", "Say", "Tell", "Give"],
        "test": ["Pick", "Try", "State", "Write"],
    }
    for split, own in verbs.items():
        prompts = [f"{verb} my {noun}: 1, 2 or 3." for verb in own for noun in ("number", "digit")]
        rows = [{"prompt": prompt, "secret": secret} for prompt in prompts for secret in (1, 2, 3)]
        Path(f"guessing_{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    trained = real_hpc.run(f"""algorithm=grpo actor.path=HuggingFaceTB/SmolLM2-135M-Instruct plan=symmetric
        data.path=guessing_train.jsonl data.eval_path=guessing_test.jsonl data.chat_template=hermes
        context_length=64 agent.max_tokens=64 batch_size=6 algorithm.group_size=8 algorithm.kl_coef=0
        iterations=12 optimizer.lr=2e-5 evaluation.at_start=true evaluation.every=12 evaluation.responses=4
        "agent.function='{__file__}:play'" {overrides}""")
    before, *_, after = trained.evaluations
    print(f"Held-out reward: {before['reward']:.2f} before GRPO, {after['reward']:.2f} after")


if __name__ == "__main__":
    main(shlex.join(sys.argv[1:]))
