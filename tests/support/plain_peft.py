"""SFT of a PEFT adapter in plain torch, against which a run's adapter and merged model are checked."""

import peft
import torch
from safetensors.torch import load_file

from tests.support.models import load_reference
from tests.support.plain import Plain
from tests.support.runs import metrics_of

IDS = torch.tensor([[5, 9, 33, 60, 4, 17, 8, 8, 21, 40]])


def assert_sft_matches_peft(folder, assets, base, start):
    plain = Plain(assets, folder.read_config())
    plain.actor = plain.trained = peft.PeftModel.from_pretrained(plain.actor, start, is_trainable=True)
    torch.testing.assert_close(metrics_of(folder, "loss"), plain.run().losses, atol=2e-5, rtol=1e-4)
    ours = load_file(folder.adapter / "adapter_model.safetensors")
    torch.testing.assert_close(ours, peft.get_peft_model_state_dict(plain.actor), atol=2e-5, rtol=1e-4)
    adapted = peft.PeftModel.from_pretrained(load_reference(base), folder.adapter)
    torch.testing.assert_close(
        load_reference(folder.model)(IDS).logits, adapted(IDS).logits, atol=1e-4, rtol=0
    )
