"""On-policy distillation: the actor samples, and lowers its reverse KL to the reference, its teacher."""

from real_hpc.algorithms.common import keys_of, log_ratio_to_reference, rollout_calls, train_call
from real_hpc.algorithms.policy import train_policy
from real_hpc.core.config import Config
from real_hpc.core.errors import UserError
from real_hpc.core.graph import ADVANTAGES_KEY, ModelFunctionCallDef, auto
from real_hpc.core.interface import Batch, Context, Model


def actor_train(model: Model, batch: Batch, context: Context) -> None:
    advantages = -log_ratio_to_reference(batch, context)
    if context.config.algorithm.advantage:
        advantages = advantages + batch[ADVANTAGES_KEY][..., None]
    train_policy(model, batch, context, advantages)


@auto
def distill(config: Config) -> list[ModelFunctionCallDef]:
    """A reward is optional. It is logged and evaluated, and trained on only through `algorithm.advantage`."""
    if not config.reference.is_named:
        raise UserError("algorithm=distill needs a teacher: reference.path=NAME_OR_FOLDER")
    responses = config.algorithm.group_size
    calls = rollout_calls(config, responses, reference=True, reward=config.names_reward)
    return [*calls, train_call("actor", actor_train, config, keys_of(calls), responses, splits_groups=True)]
