"""The delta rule over packed tokens, against its definition on each whole sequence."""

import itertools
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from real_hpc.backend import delta_rule, fla_support, plain_delta_rule
from real_hpc.backend.attention import Segment
from real_hpc.backend.delta_rule import DeltaRule
from real_hpc.backend.traits import CPU, CUDA
from real_hpc.core.errors import UserError
from real_hpc.planning.profiling import fla_check

# A prompt that is shorter than the convolution, a response of one token, an empty segment, a whole chunk,
# and a prompt and a response that each span runs of chunks.
SEGMENTS = [
    Segment(range(2)),
    Segment(range(2, 3), range(2)),
    Segment(range(3, 9), range(2)),
    Segment(range(9, 9)),
    Segment(range(9, 73)),
    Segment(range(73, 140)),
    Segment(range(140, 271), range(73, 140)),
    Segment(range(271, 276), range(73, 140)),
]


def random_inputs(dtype=torch.float32, taps=4):
    """One head forgets at once, and one never. The keys are alike, which is hard on a triangular solver."""
    generator = torch.Generator().manual_seed(0)
    tokens = SEGMENTS[-1].tokens.stop
    sizes = [(2, 8), (2, 8), (4, 6)]
    q, k, v = (torch.randn(tokens, *size, generator=generator) for size in sizes)
    log_decay = -torch.rand(tokens, 4, generator=generator) * torch.tensor([0, 0.05, 1, 60])
    beta = torch.rand(tokens, 4, generator=generator) ** 0.2
    filters = [torch.randn(*size, taps, generator=generator).to(dtype) for size in sizes]
    return [q.to(dtype), (k / 5 + 1).to(dtype), v.to(dtype), log_decay, beta.to(dtype), *filters]


def convolved(x, filters):
    taps = filters.shape[-1]
    channels = F.pad(x.flatten(1).T, (taps - 1, 0))
    return F.silu(F.conv1d(channels, filters.reshape(-1, 1, taps), groups=len(channels))).T.reshape(x.shape)


def token_by_token(q, k, v, log_decay, beta, state=None):
    q, k = (x * (x.square().sum(2, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], dim=1)[..., None] for x in (q, k))
    state = v.new_zeros(v.shape[1], k.shape[2], v.shape[2]) if state is None else state
    outputs = []
    for query, key, value, decay, share in zip(q, k, v, log_decay.exp(), beta):
        state = state * decay[:, None, None]
        state = state + key * (share[:, None] * (value - (state * key).sum(1)))[:, None]
        outputs.append((state * query).sum(1) / q.shape[2] ** 0.5)
    return torch.stack(outputs), state


def by_definition(*inputs):
    outputs = []
    for tokens, prefix in SEGMENTS:
        if tokens:
            own = [x[[*prefix, *tokens]] for x in inputs[:5]]
            output, _ = token_by_token(*map(convolved, own[:3], inputs[5:]), *own[3:])
            outputs.append(output[len(prefix) :])
    return torch.cat(outputs)


def with_gradients(function, inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    output = function(*inputs)
    incoming = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(output)
    return [x.cpu().double() for x in (output.detach(), *torch.autograd.grad(output, inputs, incoming))]


def assert_follows_the_definition(inputs, device, tolerance):
    rule = DeltaRule(SEGMENTS, torch.device(device), inputs[0].dtype)
    ours = with_gradients(lambda *x: rule(*x[:5], filters=x[5:]), [x.to(device) for x in inputs])
    for own, exact in zip(ours, with_gradients(by_definition, [x.double() for x in inputs])):
        assert (own - exact).norm() < tolerance * exact.norm()


@pytest.mark.parametrize(
    "dtype, taps, tolerance", [(torch.float32, 4, 1e-5), (torch.float32, 1, 1e-5), (torch.bfloat16, 4, 0.03)]
)
def test_each_response_continues_its_prompt(dtype, taps, tolerance, device, monkeypatch):
    monkeypatch.setattr(plain_delta_rule, "DELTA_RUN_CHUNKS", 2)
    assert_follows_the_definition(random_inputs(dtype, taps), device, tolerance)


def _chunk_gated_delta_rule(*, q, k, v, g, beta, initial_state, output_final_state, cu_seqlens, **options):
    """Does what fla documents for these arguments."""
    assert options.pop("use_qk_l2norm_in_kernel") and options.pop("cu_seqlens_cpu").equal(cu_seqlens)
    assert not options and len(q) == 1
    spans = list(itertools.starmap(slice, itertools.pairwise(cu_seqlens.tolist())))
    states = [None] * len(spans) if initial_state is None else initial_state
    results = [
        token_by_token(*(x[0, span] for x in (q, k, v, g, beta)), state)
        for span, state in zip(spans, states, strict=True)
    ]
    outputs, last_states = zip(*results)
    return torch.cat(outputs)[None], torch.stack(last_states) if output_final_state else None


def _causal_conv1d(x, weight, activation):
    assert activation == "silu" and len(x) == 1 and weight.dim() == 2
    return convolved(x[0], weight)[None], None


@pytest.fixture
def fla(monkeypatch):
    """Stands in for the package, whose kernels need a GPU."""
    package = SimpleNamespace(chunk_gated_delta_rule=_chunk_gated_delta_rule, causal_conv1d=_causal_conv1d)
    for name in ("fla.ops.gated_delta_rule", "fla.modules.causal_conv1d"):
        monkeypatch.setitem(sys.modules, name, package)
    for module in (delta_rule, fla_check):
        monkeypatch.setattr(module, "fla_obstacle", lambda *_: None)
    return package


def test_doctor_finds_a_backward_pass_that_loses_the_prompt_s_share(fla):
    cpu = torch.device("cpu")
    assert "within 0.0% of plain torch's" in fla_check.check_fla(cpu, torch.float32)

    def wrong(initial_state, **others):
        state = None if initial_state is None else initial_state.detach()
        return _chunk_gated_delta_rule(initial_state=state, **others)

    fla.chunk_gated_delta_rule = wrong
    with pytest.raises(UserError, match="the gradient of the keys is off by"):
        fla_check.check_fla(cpu, torch.float32)


def test_the_calls_to_fla_pass_each_prompt_s_state_to_its_responses(fla, monkeypatch):
    monkeypatch.setattr(delta_rule, "plain_delta_rule", None)
    assert_follows_the_definition(random_inputs(), "cpu", 1e-5)


@pytest.mark.parametrize(
    "version, device, value_bytes, deterministic, reason",
    [
        ("0.6.2", CUDA, 2, False, None),
        ("0.6.2", CPU, 2, False, "only for bfloat16 on GPUs"),
        ("0.6.2", CUDA, 4, False, "only for bfloat16 on GPUs"),
        ("0.6.2", CUDA, 2, True, "runtime.deterministic"),
        ("0.4.0", CUDA, 2, False, "is 0.4.0; run pip install"),
        (None, CUDA, 2, False, "not installed; run pip install"),
    ],
)
def test_fla_runs_only_where_it_is_right(version, device, value_bytes, deterministic, reason, monkeypatch):
    monkeypatch.setattr(fla_support, "fla_version", lambda: version)
    obstacle = fla_support.fla_obstacle(device, value_bytes, deterministic)
    assert reason in obstacle if reason else obstacle is None
