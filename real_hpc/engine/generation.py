"""Generation on one replica. Micro-batches circle through the pipeline, one for each stage at a time."""

import itertools

import torch
import torch.distributed as dist
from torch import Tensor

from real_hpc.backend.collectives import exchange
from real_hpc.backend.linear import packed_weights
from real_hpc.engine.decoder import Decoder
from real_hpc.engine.groups import Groups
from real_hpc.generation.sampling import Sampling
from real_hpc.models.stage import Stage


@torch.no_grad()
def generate(
    stage: Stage, groups: Groups, prompt: Tensor, keys: Tensor, settings: Sampling, micro_batches: int
) -> tuple[Tensor, Tensor]:
    """Return token ids and log-probabilities [prompts, responses, tokens] on every rank of the replica."""
    size = (*keys.shape, settings.max_new_tokens)
    response = torch.full(size, -1, device=stage.device)
    logprobs = torch.zeros(size, device=stage.device)
    if not len(prompt):
        return response, logprobs
    prompt, stages = prompt.cpu(), groups.layout.pp
    # Prompts of similar length share a cache, which is as wide as its longest.
    chunks = (prompt >= 0).sum(1).argsort(stable=True).tensor_split(min(micro_batches, len(prompt)))
    with packed_weights(stage.matrices()):
        for start in range(0, len(chunks), stages):
            wave = chunks[start : start + stages]
            decoders = [Decoder(stage, prompt[rows], keys[rows], settings) for rows in wave]
            _circulate(decoders, groups)
            rows = torch.cat(wave).to(stage.device)
            response[rows] = torch.cat([decoder.response for decoder in decoders]).view(-1, *size[1:])
            logprobs[rows] = torch.cat([decoder.logprobs for decoder in decoders]).view(-1, *size[1:])
            del decoders  # free these caches before the next are made
    if stages > 1:
        for result in (response, logprobs):
            dist.broadcast(result, groups.stage_rank(-1), groups.pp)
    return response, logprobs


def _circulate(decoders: list[Decoder], groups: Groups) -> None:
    """At each tick a stage passes on its last result and takes its next input, in one paired exchange."""
    number, stages = groups.place.pp, groups.layout.pp
    message: list[Tensor] = []
    for tick in itertools.count():
        slot = (tick - number) % stages
        due = tick >= number and slot < len(decoders) and not decoders[slot].finished
        if stages > 1:
            inbox = decoders[slot].inbox() if due else []
            operations = [
                dist.P2POp(dist.isend, t, groups.stage_rank(number + 1), groups.pp) for t in message
            ]
            operations += [dist.P2POp(dist.irecv, t, groups.stage_rank(number - 1), groups.pp) for t in inbox]
            exchange(operations)
            del inbox, operations
        if all(decoder.finished for decoder in decoders):
            return
        message = decoders[slot].advance() if due else []
