"""A delta net's convolution and recurrence on the Triton kernels of fla-core."""

import itertools

import torch
from torch import Tensor

from real_hpc.backend.attention import Segment
from real_hpc.backend.device import upload


def convolve(x: Tensor, filters: Tensor) -> Tensor:
    """SiLU of a causal convolution of one sequence x [tokens, channels] with `filters` [channels, taps]."""
    from fla.modules.causal_conv1d import causal_conv1d

    output, _ = causal_conv1d(x[None], filters, activation="silu")
    return output.squeeze(0)


class _Launch:
    """Segments that the kernel takes at once."""

    def __init__(self, segments: list[Segment], numbers: list[int], device: torch.device) -> None:
        self.numbers = numbers
        self.lengths = [len(segments[number].tokens) for number in numbers]
        # With a copy of the offsets on the host, fla need not read them back from the device.
        self._host_offsets = torch.tensor([0, *itertools.accumulate(self.lengths)])
        self._offsets = upload(self._host_offsets, device)

    def __call__(
        self, inputs: list[Tensor], first_states: Tensor | None = None, gives_states: bool = False
    ) -> tuple[Tensor, Tensor]:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        q, k, v, log_decay, beta = (x[None] for x in inputs)
        output, last_states = chunk_gated_delta_rule(
            q=q,
            k=k,
            v=v,
            g=log_decay,
            beta=beta,
            initial_state=first_states,
            output_final_state=gives_states,
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=self._offsets,
            cu_seqlens_cpu=self._host_offsets,
        )
        return output.squeeze(0), last_states

    def own_part(self, by_segment: list[tuple[Tensor, ...]]) -> list[Tensor]:
        return [torch.cat([parts[number] for number in self.numbers]) for parts in by_segment]


class FlaRecurrence:
    """One launch takes the segments without a prefix. A second starts the others from those last states."""

    def __init__(self, segments: list[Segment], device: torch.device) -> None:
        self._lengths = [len(segment.tokens) for segment in segments]
        roots = [number for number, segment in enumerate(segments) if not segment.prefix]
        branches = [number for number, segment in enumerate(segments) if segment.prefix]
        self._roots = _Launch(segments, roots, device)
        self._branches = _Launch(segments, branches, device)
        place_of = {segments[number].tokens: place for place, number in enumerate(roots)}
        parents = [place_of[segments[number].prefix] for number in branches]
        self._parents = upload(torch.tensor(parents, dtype=torch.long), device)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        inputs = [q, k, v, log_decay, beta]
        if not self._branches.numbers:
            return self._roots(inputs)[0]
        by_segment = [x.split(self._lengths) for x in inputs]
        of_roots, states = self._roots(self._roots.own_part(by_segment), gives_states=True)
        first_states = states.index_select(0, self._parents)
        of_branches, _ = self._branches(self._branches.own_part(by_segment), first_states)
        outputs = dict(zip(self._roots.numbers, of_roots.split(self._roots.lengths)))
        outputs |= zip(self._branches.numbers, of_branches.split(self._branches.lengths))
        return torch.cat([outputs[number] for number in sorted(outputs)])
