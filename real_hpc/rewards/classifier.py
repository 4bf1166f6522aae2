"""Any Transformers sequence classifier as a reward. Each rank runs the whole model, unsharded."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from real_hpc.core.limits import CLASSIFIER_TOKENS
from real_hpc.models.weights import head_outputs


class Classifier:
    def __init__(self, folder: str, label: int | None, device: torch.device, dtype: torch.dtype) -> None:
        """The reward is the probability of `label`, or the first logit if `label` is None."""
        from transformers import AutoModelForSequenceClassification
        from transformers.utils import logging

        logging.disable_progress_bar()
        # A config without id2label means two labels to Transformers, whatever the head has.
        labels = {"num_labels": 1} if head_outputs(Path(folder)) == 1 else {}
        model: Any = AutoModelForSequenceClassification.from_pretrained(
            folder, dtype=dtype, trust_remote_code=False, **labels
        )
        self.model = model.to(device).eval()
        # Memory that safetensors maps from the file could not be offloaded.
        for parameter in self.model.parameters():
            parameter.data = parameter.data.clone()
        self._label = label
        self._device = device

    @torch.no_grad()
    def score(self, sequences: list[list[int]]) -> Tensor:
        scores = torch.zeros(len(sequences), device=self._device)
        pad = self.model.config.get_text_config().pad_token_id
        waiting = sorted(range(len(sequences)), key=lambda index: -len(sequences[index]))
        while waiting:
            width = len(sequences[waiting[0]])
            count = 1 if pad is None else max(1, CLASSIFIER_TOKENS // width)
            batch = waiting[:count]
            waiting = waiting[count:]
            ids = torch.tensor(
                [sequences[i] + [pad] * (width - len(sequences[i])) for i in batch], device=self._device
            )
            mask = torch.arange(width) < torch.tensor([len(sequences[i]) for i in batch])[:, None]
            logits = self.model(input_ids=ids, attention_mask=mask.long().to(self._device)).logits.float()
            if self._label is None:
                scores[batch] = logits[:, 0]
            else:
                independent = self.model.config.problem_type == "multi_label_classification"
                scores[batch] = (logits.sigmoid() if independent else logits.softmax(1))[:, self._label]
        return scores
