"""Trains on a `verifiers` environment, unchanged. It needs `pip install 'verifiers<0.4'`.

python -m real_hpc.examples.verifiers_adapter ENVIRONMENT algorithm=grpo actor.path=MODEL [OVERRIDES]
"""

import functools
import json
import shlex
import ssl
import sys
from pathlib import Path

import verifiers
from openai import AsyncOpenAI, DefaultAsyncHttpxClient

import real_hpc

CERTIFICATES = ssl.create_default_context()  # Each client would otherwise load them again.
load_environment = functools.cache(verifiers.load_environment)


async def play(base_url, api_key, environment, example, **row):
    http = DefaultAsyncHttpxClient(verify=CERTIFICATES)
    async with AsyncOpenAI(base_url=base_url, api_key=api_key, http_client=http) as client:
        output = await load_environment(environment).run_rollout(
            json.loads(example), verifiers.OpenAIChatCompletionsClient(client), "policy", sampling_args={}
        )
    # The library keeps errors to itself. An empty reply or a bad call is the model's, and has its reward.
    error = output.get("error")
    if error and not any(name in error["error_chain_str"] for name in ("EmptyModelResponse", "Tool")):
        raise RuntimeError(error["error_chain_repr"])
    return output["metrics"] | {"score": output["reward"]}


def write_rows(name: str, dataset, path: Path) -> Path:
    """An example is stored as one text, so that it reaches the environment exactly as it was."""
    rows = ({"prompt": each["prompt"], "environment": name, "example": json.dumps(each)} for each in dataset)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def main(name: str, *overrides: str) -> None:
    environment = load_environment(name)
    data = f"data.path={write_rows(name, environment.get_dataset(), Path('verifiers_train.jsonl'))}"
    if held_out := environment.build_eval_dataset():
        data += f" data.eval_path={write_rows(name, held_out, Path('verifiers_test.jsonl'))}"
    real_hpc.run(f""" {data} "agent.function='{__file__}:play'" {shlex.join(overrides)}""")


if __name__ == "__main__":
    main(*sys.argv[1:])
