"""What people run without us: plain Transformers loops, and TRL.

All take the same questions, lengths and dtype as our runs, include the optimizer's step, and get
their faster settings: SDPA, fused AdamW, no gradient checkpointing, logits at response positions only.
"""

import copy
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from real_hpc.core.files import append_lines

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = 4
NEW_TOKENS = 64
STEPS = 4
MOST_TOKENS = 256
"""The limit where responses end by themselves."""


@dataclass
class Setting:
    rows: list[dict[str, str]]
    device: str
    dtype: str
    log: Path
    responses: int = 8

    def model(self) -> Any:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, self.dtype))
        return model.to(self.device)

    def end_step(self, response_length: float | None = None) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()
        append_lines(self.log, [{"response_length": response_length}])

    def chats(self) -> list[list[dict[str, str]]]:
        return [[{"role": "user", "content": row["question"]}] for row in self.rows]


def _run_steps(setting: Setting, step: Callable[[Any], float | None]) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    for start in range(0, STEPS * PROMPTS, PROMPTS):
        chats = [chat for chat in setting.chats()[start : start + PROMPTS] for _ in range(setting.responses)]
        prompts = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        setting.end_step(step(prompts.to(setting.device)))


def _generate(model: Any, prompts: Any) -> dict[str, torch.Tensor]:
    ids = model.generate(
        **prompts, do_sample=True, top_k=0, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS
    )
    return {
        "input_ids": ids,
        "attention_mask": torch.nn.functional.pad(prompts["attention_mask"], (0, NEW_TOKENS), value=1),
    }


def _logprobs(model: Any, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    logits = model(**batch, logits_to_keep=NEW_TOKENS + 1, use_cache=False).logits[:, :-1].float()
    return -torch.nn.functional.cross_entropy(
        logits.flatten(0, 1), batch["input_ids"][:, -NEW_TOKENS:].flatten(), reduction="none"
    ).view(-1, NEW_TOKENS)


def _chunks(batch: dict[str, torch.Tensor], size: int = 8) -> list[dict[str, torch.Tensor]]:
    """Cuts a batch into chunks of `size` sequences, and drops each chunk's columns that are all padding."""
    chunks = [
        {key: value[start : start + size] for key, value in batch.items()}
        for start in range(0, len(batch["input_ids"]), size)
    ]
    return [
        {key: value[:, chunk["attention_mask"].any(0)] for key, value in chunk.items()} for chunk in chunks
    ]


def _update(optimizer: torch.optim.Optimizer) -> None:
    torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
    optimizer.step()
    optimizer.zero_grad()


def plain_generate(setting: Setting) -> None:
    model = setting.model()

    def step(prompts: Any) -> None:
        _generate(model, prompts)

    _run_steps(setting, step)


def plain_varied(setting: Setting) -> None:
    model = setting.model()

    def mean_length(prompts: Any) -> float:
        ids = model.generate(**prompts, do_sample=True, top_k=0, max_new_tokens=MOST_TOKENS)
        stop_tokens = torch.tensor(model.generation_config.eos_token_id, device=ids.device)
        ends = torch.isin(ids[:, prompts["input_ids"].shape[1] :], stop_tokens)
        return int((ends.cumsum(1) == 0).sum() + ends.any(1).sum()) / len(ids)

    _run_steps(setting, mean_length)


def plain_grpo(setting: Setting) -> None:
    model = setting.model()
    reference = setting.model()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)

    def step(prompts: Any) -> None:
        for group in _chunks(_generate(model, prompts), setting.responses):
            reward = (group["input_ids"][:, -NEW_TOKENS:] % 2).float().mean(1, keepdim=True)
            with torch.no_grad():
                old = _logprobs(reference, group)
            new = _logprobs(model, group)
            advantage = (reward - reward.mean()) / (reward.std() + 1e-4)
            loss = 0.04 * ((old - new).exp() - (old - new) - 1) - (new - new.detach()).exp() * advantage
            (loss.mean() / PROMPTS).backward()
        _update(optimizer)

    _run_steps(setting, step)


def plain_ppo(setting: Setting) -> None:
    """With one minibatch, the old log-probabilities are the new ones, detached, and cost no pass."""
    actor = setting.model()
    reference = setting.model()
    critic = torch.nn.ModuleList(
        [
            copy.deepcopy(actor.model),
            torch.nn.Linear(actor.config.hidden_size, 1).to(actor.device, actor.dtype),
        ]
    )
    optimizers = [torch.optim.AdamW(model.parameters(), 1e-6, fused=True) for model in (actor, critic)]

    def values(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        hidden = critic[0](**batch, use_cache=False).last_hidden_state[:, -NEW_TOKENS - 1 : -1]
        return critic[1](hidden)[..., 0].float()

    def step(prompts: Any) -> None:
        for chunk in _chunks(_generate(actor, prompts)):
            with torch.no_grad():
                old_reference = _logprobs(reference, chunk)
                old_values = values(chunk)
            new = _logprobs(actor, chunk)
            rewards = -0.05 * (new.detach() - old_reference)
            rewards[:, -1] += (chunk["input_ids"][:, -NEW_TOKENS:] % 2).float().mean(1)
            advantages = rewards + torch.nn.functional.pad(old_values[:, 1:], (0, 1)) - old_values
            for position in reversed(range(NEW_TOKENS - 1)):
                advantages[:, position] += 0.95 * advantages[:, position + 1]
            (-(new - new.detach()).exp() * advantages).mean().backward()
            (values(chunk) - advantages - old_values).square().mean().backward()
        for optimizer in optimizers:
            _update(optimizer)

    _run_steps(setting, step)


def _trl_steps(
    setting: Setting, name: str, rows: list[dict[str, Any]], options: dict[str, Any], **arguments: Any
) -> None:
    import datasets
    import trl

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            setting.end_step()

    with tempfile.TemporaryDirectory() as scratch:
        common = {
            "max_steps": STEPS,
            "gradient_checkpointing": False,
            "save_strategy": "no",
            "report_to": [],
            "disable_tqdm": True,
        }
        common |= {
            "use_cpu": setting.device == "cpu",
            "bf16": setting.dtype == "bfloat16",
            "logging_strategy": "no",
        }
        config = getattr(trl, f"{name}Config")(
            scratch, model_init_kwargs={"dtype": setting.dtype}, **common, **options
        )
        trainer = getattr(trl, f"{name}Trainer")(
            MODEL,
            args=config,
            train_dataset=datasets.Dataset.from_list(rows),
            callbacks=[Clock()],
            **arguments,
        )
        trainer.train()


def odd_share(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A reward that costs nothing and differs within a group."""
    return [sum(token % 2 for token in ids) / len(ids) for ids in completion_ids]


def trl_grpo(setting: Setting) -> None:
    options: dict[str, Any] = {
        "num_generations": setting.responses,
        "per_device_train_batch_size": setting.responses,
        "gradient_accumulation_steps": PROMPTS,
    }
    options |= {
        "max_completion_length": NEW_TOKENS,
        "generation_kwargs": {"min_new_tokens": NEW_TOKENS},
        "beta": 0.04,
        "shuffle_dataset": False,
    }
    _trl_steps(
        setting, "GRPO", [{"prompt": chat} for chat in setting.chats()], options, reward_funcs=odd_share
    )


def pairs_of(setting: Setting) -> list[dict[str, Any]]:
    """Pairs each question's own answer with the previous question's."""
    answers = [[{"role": "assistant", "content": row["answer"]}] for row in setting.rows]
    return [
        {"prompt": chat, "chosen": answers[n], "rejected": answers[n - 1]}
        for n, chat in enumerate(setting.chats())
    ]


def trl_dpo(setting: Setting) -> None:
    options = {
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": PROMPTS,
        "train_sampling_strategy": "sequential",
    }
    _trl_steps(setting, "DPO", pairs_of(setting), options)
