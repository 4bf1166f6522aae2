"""The typed configuration. docs/configuration.py generates its reference page from these docstrings."""

from dataclasses import dataclass, field
from typing import Any

from real_hpc.core.bounds import not_negative, one_of, positive

GPU_REQUESTS = ("gres", "gpus-per-node", "gpus", "none")
PLANS = (
    "search",
    "heuristic",
    "symmetric",
    "deepspeed_chat",
    "openrlhf",
    "nemo_aligner",
    "verl",
    "even_split",
)
STALE_IMPORTANCE_CAP = 2.0
MOST_DROPPED_SHARE = 0.95
LARGEST_SEED = 2**31 - 1


@dataclass
class ModelConfig:
    path: str | None = None
    """A folder, a Hub name, or `NAME@REVISION`. Without one, `config` defines a model with random weights."""
    config: dict[str, Any] | None = None
    """Keys that replace those of the checkpoint's config.json, as in `+actor.config.rope_theta=1e6`."""
    architecture: dict[str, Any] | None = None
    """Set by a preset, so that `real-hpc plan` downloads nothing. A run reads the checkpoint's own."""

    @property
    def is_named(self) -> bool:
        """A `config` without a `model_type` only changes keys of this role's default model."""
        return bool(self.path or "model_type" in (self.config or {}))


@dataclass
class RewardConfig(ModelConfig):
    function: Any = None
    """`file.py:name`, `module:name`, `gsm8k`, `gsm8k_format` or `math`, or a list of these."""
    weights: list[float] | None = None
    """A weight for each function; 1 each by default."""
    model_weight: float = 1.0
    """The weight of the reward model's score in the sum."""
    label: str | None = None
    """For a classifier with several labels, the one whose probability is the reward; the last by default."""
    timeout_seconds: float = positive(60.0)
    """The time limit for one call of a function."""
    workers: int = positive(2)
    """Processes that run the functions, per data-parallel replica."""
    trial: bool = True
    """Call each function once before queueing. Turn this off for one that only works on compute nodes."""
    error_score: float | None = None
    """The score used if a function raises, hangs or returns an invalid value. By default the run stops."""
    concurrency: int = positive(64)
    """The most calls of async functions at once, per data-parallel replica."""
    reward_kwargs: dict[str, Any] = field(default_factory=dict)
    """More keyword arguments for the functions that take them, as in `+reward.reward_kwargs.strict=true`."""
    retries: int = not_negative(6)
    """How often a call is repeated after a network or storage error: after 1, 2, 4... s, at most 60."""
    score_early: bool = True
    """Run the functions on a group as soon as it ends, while other groups still decode."""


@dataclass
class AlgorithmConfig:
    name: str = "ppo"
    """The same as `algorithm=`: a preset's name brings the preset's settings."""
    file: str | None = None
    """`file.py` or `file.py:name` of your own `@auto` algorithm."""
    options: dict[str, Any] = field(default_factory=dict)
    """Arbitrary settings for your own algorithm, advantage or loss, as in `+algorithm.options.keep=2`."""
    minibatches: int = positive(1)
    """Optimizer updates per iteration."""
    group_size: int = positive(1)
    """Responses per prompt."""
    kl_coef: float = not_negative(0.0)
    """The weight of the KL penalty. At 0, only PPO still runs the reference model."""
    kl_target: float | None = positive(None)
    """PPO: adapt `kl_coef` toward this KL per response."""
    kl_horizon: int = positive(10000)
    """PPO: the number of responses over which the adaptive coefficient changes by up to 20%."""
    clip: float = positive(0.2)
    """The clipping range of the policy ratio."""
    clip_high: float | None = positive(None)
    """A separate clipping range for the upper side (clip-higher)."""
    value_clip: float = positive(0.2)
    """PPO: how far a value may move in an iteration before its loss is clipped."""
    reward_clip: float | None = positive(None)
    """Clamp scores to plus or minus this."""
    gamma: float = not_negative(1.0, at_most=1)
    """PPO: the discount factor."""
    gae_lambda: float = not_negative(0.95, at_most=1)
    """PPO: the lambda of generalised advantage estimation."""
    whiten_advantages: bool = True
    """PPO: scale advantages to mean 0 and standard deviation 1 over the batch."""
    divide_by_deviation: bool = True
    """GRPO: divide advantages by their group's standard deviation."""
    loss_mean: str = one_of("token", "sequence", "constant", default="token")
    """Average over each `token`, within each `sequence` first, or over a `constant` `max_new_tokens` each."""
    beta: float = positive(0.1)
    """DPO: the scale of the implicit reward."""
    ratio: str = one_of("token", "sequence", default="token")
    """One policy ratio per `token`, or their geometric mean per `sequence` (GSPO)."""
    clip_mode: str = one_of("objective", "weight", default="objective")
    """Clip the `objective` (PPO), or cap the ratio at 1 + `clip_high` and use it as a `weight` (CISPO)."""
    dual_clip: float | None = positive(None)
    """Cap the ratio at this where the advantage is negative. verl uses 3."""
    entropy_coef: float = not_negative(0.0)
    """The weight of a bonus for the mean entropy per token."""
    overlong_tokens: int | None = not_negative(0)
    """A response loses reward, linearly, over this many last tokens of its limit; `null` means a fifth."""
    overlong_penalty: float = not_negative(1.0)
    """What a response at the limit loses with `overlong_tokens`."""
    recompute_logprobs: bool = False
    """Take the ratio against the trainer's own log-probabilities before the update, not the sampler's."""
    importance_cap: float | None = positive(None)
    """Recompute, and weight each token by its recomputed over its sampled probability, up to this."""
    skip_zero_advantages: bool = True
    """Without a KL or entropy term, compute nothing for a response whose advantage is zero."""
    advantage: str | None = None
    """`file.py:name` of your function that turns the whole batch's rewards and scores into advantages."""
    loss: str | None = None
    """`file.py:name` of your function that gives each token's loss, in place of the clipped objective."""
    mask_truncated: bool = False
    """Put no loss on a response that was cut at its limit. Its reward still counts in its group."""
    replay_routing: bool = True
    """With experts, the actor trains with the experts that it chose while it sampled."""


@dataclass
class DataConfig:
    path: Any = None
    """A file, a saved data set's folder, a Hub data set, or a list of these. By default, built-in rows."""
    eval_path: Any = None
    """Held-out rows for evaluation, given in the same way as `path`."""
    split: str = "train"
    """The split of a Hugging Face data set."""
    eval_split: str = "test"
    """The split for `eval_path`."""
    subset: str | None = None
    """The configuration of a Hub data set."""
    prompt_key: str | None = None
    """The prompt's column. By default, the first of prompt, input, question, instruction, query, problem."""
    completion_key: str | None = None
    """The completion's column. By default, the first of completion, response, output, solution, answer."""
    chosen_key: str = "chosen"
    """The column with the better response of a pair."""
    rejected_key: str = "rejected"
    """The column with the worse response of a pair."""
    label_key: str | None = None
    """For pairs, a column with 1 if `chosen_key` is better, else 2. For rewards, OpenRLHF's `labels`."""
    chat: bool = False
    """Apply the chat template to plain-text prompts, as a user message. Message lists always get it."""
    chat_template: str | None = None
    """A Jinja file to use in place of the tokenizer's template, or `hermes`: ChatML with tool calls."""
    encoding: str | None = None
    """The text encoding of a file that is not in UTF-8, as in `cp1250`."""
    delimiter: str | None = None
    """The CSV delimiter, for a file where it cannot be detected."""
    overlong: str = one_of("refuse", "drop", default="refuse")
    """What happens to a row over the length limit: `refuse` the file, or `drop` and count the row."""
    shuffle: bool = True
    """Take rows in a new seeded order each epoch."""
    synthetic: bool = False
    """The same as `data=synthetic`."""
    template_arguments: dict[str, Any] = field(default_factory=dict)
    """Chat template arguments, as in `+data.template_arguments.enable_thinking=false`. A row's values win."""
    train_on: str = one_of("all", "assistant", default="all")
    """SFT: train on `all` tokens of a whole chat or a completion, or only on the `assistant`'s turns."""
    quoted: bool | None = None
    """Whether quotes in a CSV or TSV file enclose cells. By default they do, and stray ones are reported."""
    weights: list[float] | None = None
    """A weight for each entry of `path`, which gives its share of every batch. By default, its size does."""
    retire_above: float | None = not_negative(None, at_most=1)
    """Leave a prompt out from now on, once the share of its group that passes is above this."""

    @property
    def prompt_is_optional(self) -> bool:
        """Whether a row may lack a prompt. The launch overrides this for an agent's rows."""
        return False


@dataclass
class LengthsConfig:
    mean_prompt: float | None = positive(None)
    """The expected prompt length, for `data=synthetic`, an environment, and planning without data."""
    mean_response: float | None = positive(None)
    """The expected response length. By default, every generated response is planned at its limit."""
    from_run: str | None = None
    """An earlier run's folder. Its last iterations give the means that are not set, and the spread."""


class Fp8Settings:
    """The settings that choose FP8, which both a config and an engine have."""

    quantization: str | None
    cache_dtype: str | None

    @property
    def uses_fp8(self) -> bool:
        return bool(self.quantization or self.cache_dtype)


@dataclass
class GenerationConfig(Fp8Settings):
    max_new_tokens: int | None = positive(None)
    """The most tokens to generate per response; half of `context_length` by default."""
    temperature: float = not_negative(1.0)
    """The sampling temperature; 0 is greedy decoding."""
    top_k: int = not_negative(0)
    """Sample from this many of the likeliest tokens; 0 keeps every token."""
    top_p: float = positive(1.0, at_most=1)
    """Sample from the likeliest tokens that add up to this probability; 1 keeps every token."""
    ignore_eos: bool = False
    """Always generate `max_new_tokens`."""
    plain_sampling: bool = False
    """Do not warn that the penalties and token bans in a checkpoint's generation_config.json are not used."""
    stop: Any = None
    """End a response at the token that completes one of these texts, as in `'["</answer>", "\\nQ:"]'`."""
    engine: str = one_of("auto", "builtin", "vllm", default="auto")
    """`builtin`, `vllm`, or `auto`: vLLM for bfloat16 on GPUs, where it is installed and can serve."""
    python: str | None = None
    """The interpreter that has vLLM. By default `$REAL_HPC_VLLM_PYTHON`, or else the ranks' own."""
    drafter: str | None = None
    """vLLM: `ngram`, or the folder or Hub name of a small model or an EAGLE-3 head that drafts tokens."""
    draft_tokens: int = positive(3)
    """The tokens that the drafter proposes in each decode step."""
    quantization: str | None = one_of("fp8", "fp8_per_block", default=None)
    """vLLM: generate with FP8 matrices. `fp8` has one scale for each, and `fp8_per_block` per 128 x 128."""
    cache_dtype: str | None = one_of("fp8", default=None)
    """vLLM: keep the KV cache in `fp8`. By default it has the run's `dtype`."""


@dataclass
class ToolsConfig:
    functions: Any = None
    """`file.py:name` or `module:name` of a function that the model may call, or a list of these."""
    environment: str | None = None
    """`file.py:Name` of a class with one instance per response. Its public methods are tools."""
    max_turns: int | None = not_negative(None)
    """The most turns of a response whose calls are run. By default only the length limit ends it."""
    timeout_seconds: float = positive(60.0)
    """The time limit for one call."""
    max_output: int | None = positive(None)
    """The most characters of a call's output, cut in the middle. By default it suits the response's limit."""
    workers: int | None = positive(None)
    """The most processes for tools per generating replica. By default what fits in 2 GiB, from 2 to 64."""
    environment_reward: bool | None = None
    """Add the environment's `get_reward()` to the reward. On by default if it has one."""
    trial: bool = True
    """Reset the environment before queueing. Turn this off for one that only works on compute nodes."""

    @property
    def are_on(self) -> bool:
        return bool(self.functions or self.environment)


@dataclass
class AgentConfig:
    function: str | None = None
    """`file.py:name` or `module:name` of `async def name(base_url, api_key, **row)`. It plays an episode."""
    max_tokens: int | None = positive(None)
    """The most tokens in all of an episode's segments. By default 4 contexts up to 16,384, or else one."""
    timeout_seconds: float = positive(60.0)
    """How long an agent may work without asking the model. Its waits for the model do not count."""
    workers: int = positive(2)
    """Processes that run the episodes, per generating replica."""
    settle_seconds: float = positive(1.0)
    """With `rollout.round_tokens`, a round ends once no agent has made a request for this long."""


@dataclass
class RolloutConfig:
    staleness: int = not_negative(0)
    """Generate with the weights of this many iterations earlier, so that generation can overlap training."""
    round_tokens: int | None = positive(None)
    """The most tokens that a response gains per round. An unfinished one goes on in the next round."""
    drop_equal_rewards: bool = False
    """Drop each group whose rewards are all equal, and sample more prompts (DAPO's dynamic sampling)."""
    max_rounds: int = positive(10)
    """With `drop_equal_rewards`, end the run if this many rounds of scoring do not fill a batch."""
    correct_stale_tokens: bool = True
    """With the queue or with FP8, `algorithm.importance_cap` is 2 unless it is set."""
    keep_cache: bool = False
    """With `round_tokens`, an unfinished response keeps its KV cache across an update of the weights."""

    @property
    def uses_queue(self) -> bool:
        return bool(self.staleness or self.round_tokens or self.drop_equal_rewards)


@dataclass
class OptimizerConfig:
    lr: float | None = not_negative(None)
    """AdamW's peak rate: 2e-5 for SFT, 1e-5 for a reward model, or else 1e-6; ten times that with LoRA."""
    critic_lr: float | None = not_negative(None)
    """The critic's peak learning rate; `lr` by default."""
    beta1: float = not_negative(0.9, at_most=0.999999)
    """The decay rate of AdamW's first moment."""
    beta2: float = not_negative(0.999, at_most=0.999999)
    """The decay rate of AdamW's second moment."""
    eps: float = positive(1e-8)
    """Added to the denominator of AdamW's update."""
    weight_decay: float = not_negative(0.0)
    """Applies to matrices, not to norms and biases."""
    max_grad_norm: float = not_negative(1.0)
    """Clip gradients to this global norm; 0 turns clipping off."""
    warmup_updates: int = not_negative(0)
    """Updates over which the learning rate rises linearly."""
    decay: str = one_of("constant", "linear", "cosine", default="constant")
    """The learning rate's schedule after the warmup: `constant`, `linear` or `cosine`."""
    final_lr_ratio: float = not_negative(0.0, at_most=1)
    """The learning rate at the end of the decay, as a fraction of the peak."""

    def peak_lr(self, model: str) -> float:
        assert self.lr is not None
        return self.critic_lr if model == "critic" and self.critic_lr is not None else self.lr


@dataclass
class JobConfig:
    partition: str | None = None
    """Overrides the cluster's partition for this stage."""
    account: str | None = None
    """Overrides `cluster.account` for this stage."""
    qos: str | None = None
    """Overrides `cluster.qos` for this stage."""
    constraint: str | None = None
    """Overrides `cluster.constraint` for this stage."""
    gpu_request: str | None = one_of(*GPU_REQUESTS, default=None)
    """Overrides `cluster.gpu_request` for this stage."""
    memory_gb: int | None = None
    """Host memory per node."""
    time_minutes: Any = positive(None)
    """The stage's time limit."""
    cpus_per_task: int | None = None
    """CPU cores per rank."""
    directives: dict[str, str | None] = field(default_factory=dict)
    """sbatch options, as in `cluster.execute.directives.reservation=team`. `null` removes one of ours."""


@dataclass
class HardwareConfig:
    name: str = "custom"
    """The device's name in reports."""
    tflops: float = positive(0.0)
    """One device's peak TFLOP/s for dense 16-bit matmuls."""
    memory_gb_per_s: float = positive(0.0)
    """Device memory bandwidth."""
    link_gb_per_s: float = positive(0.0)
    """One device's bandwidth to the others in its node, in one direction."""
    network_gb_per_s: float = positive(0.0)
    """One device's share of the bandwidth to other nodes, in one direction."""
    host_gb_per_s: float = positive(25.0)
    """Bandwidth between a device and host memory."""
    host_memory_gb: float | None = positive(None)
    """Host memory per node in GiB. It limits offloading when a job asks for all memory (`memory_gb=0`)."""


@dataclass
class ClusterConfig:
    launcher: str = one_of("local", "slurm", default="local")
    """`local` or `slurm`; set by `cluster=`."""
    nodes: int = positive(1)
    """The number of nodes. `local` emulates several nodes on one machine."""
    devices_per_node: int | None = positive(None)
    """Ranks per node. With `local`, the default is the machine's number of GPUs, or else two CPU ranks."""
    device: str = one_of("auto", "cpu", "cuda", default="auto")
    """`cpu` or `cuda`; `local` also accepts `auto`."""
    device_memory_gb: float | None = positive(None)
    """Memory per device in GiB. By default, what this machine or the profile reports."""
    usable_memory: float | None = positive(None)
    """Fraction of device memory for a plan: by default 0.95 on GPU (context and NCCL count), 0.9 on CPU."""
    hardware: HardwareConfig | None = None
    """The device's data sheet, which lets `real-hpc plan` work without a measured profile."""
    partition: str | None = None
    """The Slurm partition for profiling and execution."""
    cpu_partition: str | None = None
    """The Slurm partition for the search; `partition` by default."""
    account: str | None = None
    """The Slurm account for all stages."""
    qos: str | None = None
    """The Slurm quality of service for all stages."""
    constraint: str | None = None
    """The Slurm node constraint for profiling and execution."""
    gpu_request: str = one_of(*GPU_REQUESTS, default="gres")
    """How jobs request GPUs: `gres`, `gpus-per-node`, `gpus` or `none`."""
    gpu_type: str | None = None
    """The TYPE in `--gres=gpu:TYPE:8`."""
    time_minutes: Any = positive(240)
    """The execution job's time limit, in minutes or as Slurm writes it. The job requeues until it is done."""
    signal_seconds: int = positive(120)
    """How long before the time limit Slurm warns a job; at most a sixth of the limit."""
    allocation: str = one_of("auto", "new", "current", default="auto")
    """`new` submits jobs, `current` uses the current allocation, and `auto` uses it if it is big enough."""
    template_dir: str | None = None
    """A folder of sbatch templates that replace or extend the built-in ones."""
    python: str | None = None
    """The Python interpreter on compute nodes; by default, the one that runs `real-hpc`."""
    environment: dict[str, str] = field(default_factory=dict)
    """Variables that the job scripts export. Secrets are refused: jobs inherit those from your shell."""
    site: dict[str, Any] = field(default_factory=dict)
    """Arbitrary values for a site's own templates."""
    profile: JobConfig = field(default_factory=JobConfig)
    search: JobConfig = field(default_factory=JobConfig)
    execute: JobConfig = field(default_factory=JobConfig)
    directives: dict[str, str | None] = field(default_factory=dict)
    """sbatch options for all stages. A stage's own `directives` win."""
    master_address: str | None = None
    """How other nodes reach rank 0: an interface such as `ib0`, or a name such as `"{host}i"`."""
    wrapper: list[str] = field(default_factory=list)
    """Words between `srun` and Python, such as a container's command."""

    @property
    def node_size(self) -> int:
        assert self.devices_per_node is not None
        return self.devices_per_node

    @property
    def world_size(self) -> int:
        return self.nodes * self.node_size


@dataclass
class PlanConfig:
    name: str = one_of(*PLANS, default="search")
    """Set by `plan=`."""
    file: str | None = None
    """A plan.json to run as it is."""
    adapt: bool | None = None
    """Search again in mid-run when lengths or times leave the estimate. On by default for `plan=search`."""
    seconds: float = positive(30.0)
    """The search's time budget. It includes pricing the options, but annealing gets at least half."""
    early_stop: bool = True
    """Stop once the search has stopped improving."""
    seed: int = not_negative(0, at_most=LARGEST_SEED)
    """The search's seed."""
    tp: int = positive(1)
    """`symmetric`: the tensor-parallel degree."""
    pp: int = positive(1)
    """`symmetric`: the number of pipeline stages."""
    cp: int = positive(1)
    """`symmetric`: the ranks that divide a micro-batch's tokens in inference and training."""
    ep: int = positive(1)
    """`symmetric`: the ranks that divide a layer's experts. Generation keeps them within its tp ranks."""
    zero3: bool = False
    """`symmetric`: shard the weights and gradients over the replicas, in inference and training."""
    micro_batches: int = positive(1)
    """`symmetric`: the number of micro-batches."""
    recompute: bool = False
    """`symmetric`: recompute activations in training."""
    cache_tokens: int | None = positive(None)
    """`symmetric`: tokens in the KV cache of one generation replica. By default `micro_batches` sets it."""
    micro_batch_tokens: int | None = positive(None)
    """`symmetric`: the most tokens per micro-batch. With it, groups are split and replicas are balanced."""
    reward_seconds: float | None = not_negative(None)
    """The time that the reward functions take per response, in one process."""
    dropped_share: float = not_negative(0.3, at_most=MOST_DROPPED_SHARE)
    """The share of groups that `rollout.drop_equal_rewards` is expected to drop."""
    tool_turns: float | None = not_negative(None)
    """How often a response is expected to wait for tools. A run goes by what it measures, once it can."""
    tool_tokens: float | None = not_negative(None)
    """The tokens of a response that are expected to come from tools and the template."""
    tool_seconds: float | None = not_negative(None)
    """The time that a response is expected to wait for tools in all."""
    keep_groups: bool = False
    """`symmetric`: decode all of a group's responses on one replica, so that its prompt is cached once."""
    accepted_tokens: float | None = positive(None)
    """The tokens that a decode step is expected to give with a drafter; 1 until set or measured."""
    equal_share: float | None = not_negative(None, at_most=1)
    """The share of groups that are expected to have equal rewards; 0 until set or measured."""
    expert_skew: float | None = not_negative(None)
    """The standard deviation of the experts' loads over their mean; 0.8 until set or measured."""

    @property
    def needs_profile(self) -> bool:
        return self.file is None and self.name != "symmetric"


@dataclass
class ProfileConfig:
    cache_dir: str = "~/.cache/real-hpc/profiles"
    """Where profiles are kept between runs. Compute nodes must have access to it."""


@dataclass
class CheckpointConfig:
    every: int = not_negative(20)
    """Iterations between checkpoints. With 0, one is saved only at the end of a job or of the run."""
    keep: int = positive(2)
    """How many checkpoints are kept."""
    minutes: float | None = not_negative(None)
    """The most time between checkpoints; 0 turns this off. By default 15, unless `every` is 0."""


@dataclass
class EvaluationConfig:
    every: int = positive(10)
    """Iterations between evaluations on `data.eval_path`. The last iteration is always evaluated."""
    at_start: bool = False
    """Also evaluate before training, as iteration 0."""
    temperature: float | None = not_negative(None)
    """The sampling temperature; 0 is greedy decoding. By default, `generation.temperature`."""
    responses: int | None = positive(None)
    """Responses per held-out prompt. By default, as many as in training."""
    pass_score: float = 1.0
    """The least reward that counts as a pass, in pass@k and for `data.retire_above`."""
    samples: int = 256
    """Responses per evaluation that are written to evaluation_samples.jsonl; -1 keeps all."""


@dataclass
class ExportConfig:
    every: int = not_negative(0)
    """Iterations between exports to exports/iteration-N, which are written while training goes on."""
    keep_best: bool = False
    """Keep the model with the best held-out reward, or else loss, in exports/best."""


@dataclass
class LoraConfig:
    rank: int | None = positive(None)
    """Freeze the trained models, and train adapters of this rank."""
    alpha: float | None = positive(None)
    """An adapter's output is scaled by this over `rank`; 16 by default."""
    targets: Any = None
    """The linear layers to adapt, under PEFT's names, as in `[q_proj,v_proj]`; `all-linear` by default."""
    path: str | None = None
    """A PEFT adapter to start from, as a folder or a Hub name. It gives the rank, alpha and targets."""
    reference: str | None = one_of("start", "base", default=None)
    """With `path`, the reference is the actor's `start` by default, or its `base`, which saves a copy."""


@dataclass
class LoggingConfig:
    samples: int = 64
    """Responses per iteration that are written to samples.jsonl; -1 keeps all."""
    tensorboard: bool = True
    """Write event files to tensorboard/."""
    wandb_project: str | None = None
    """Log to this Weights & Biases project."""
    wandb_mode: str = one_of("offline", "online", default="offline")
    """`offline`, to sync later, or `online`."""


@dataclass
class RuntimeConfig:
    stuck_seconds: float | None = positive(None)
    """Restart if no step finishes for this long. By default 10 times the longest wait, at least 600."""
    silence_seconds: float = positive(60.0)
    """Restart if a rank sends no heartbeat for this long."""
    startup_seconds: float = positive(3600.0)
    """The time limit for loading, and by default for each step of a job's first iteration."""
    restarts: int = not_negative(3)
    """The most automatic restarts in a row that save no new checkpoint."""
    skipped_iterations: int = positive(5)
    """End the run when a model has skipped all its updates in this many iterations in a row."""
    flat_iterations: int = not_negative(20)
    """Save and stop after this many iterations in a row without a learning signal; 0 never stops."""
    logprob_gap_limit: float | None = not_negative(None)
    """Stop if sampler and trainer differ by more per token. By default it suits the dtype; 0 never stops."""
    deterministic: bool = False
    """On GPUs, train with slower kernels that repeat bit for bit."""


@dataclass
class Config:
    format: int = 2
    """The format version of config.yaml, and of its run folder."""
    run_dir: str | None = None
    """The run's folder. By default, a new folder under runs/."""
    iterations: int | None = positive(None)
    """The number of iterations. By default, what `epochs` takes."""
    batch_size: int = positive(64)
    """Prompts or rows per iteration."""
    tokens_per_iteration: int | None = positive(None)
    """Sets `batch_size` to this divided by `context_length`, so a sweep over lengths has constant work."""
    context_length: int = positive(1024)
    """The most tokens in a prompt and its response together."""
    max_prompt_length: int | None = positive(None)
    """The most tokens in a prompt. If responses are generated, half of `context_length` by default."""
    seed: int = not_negative(0, at_most=LARGEST_SEED)
    """Seeds data order, sampling and random weights."""
    dtype: str | None = one_of("float32", "bfloat16", default=None)
    """`float32` or `bfloat16`. By default bfloat16 on CUDA and float32 on CPU."""
    actor: ModelConfig = field(default_factory=ModelConfig)
    reference: ModelConfig = field(default_factory=ModelConfig)
    critic: ModelConfig = field(default_factory=ModelConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    algorithm: AlgorithmConfig = field(default_factory=AlgorithmConfig)
    data: DataConfig = field(default_factory=DataConfig)
    generation: GenerationConfig = field(default_factory=GenerationConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    plan: PlanConfig = field(default_factory=PlanConfig)
    profile: ProfileConfig = field(default_factory=ProfileConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    evaluation: EvaluationConfig = field(default_factory=EvaluationConfig)
    logging: LoggingConfig = field(default_factory=LoggingConfig)
    runtime: RuntimeConfig = field(default_factory=RuntimeConfig)
    lengths: LengthsConfig = field(default_factory=LengthsConfig)
    epochs: float | None = positive(None)
    """Passes over the data, in place of `iterations`; 1 by default."""
    export: ExportConfig = field(default_factory=ExportConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    tools: ToolsConfig = field(default_factory=ToolsConfig)
    agent: AgentConfig = field(default_factory=AgentConfig)

    @property
    def has_episodes(self) -> bool:
        """Whether responses have many turns, and tokens that the model did not sample."""
        return self.tools.are_on or bool(self.agent.function)

    @property
    def episodes_give_rewards(self) -> bool:
        return bool(self.tools.environment_reward or self.agent.function)

    @property
    def episode_reward_name(self) -> str:
        """The name of the agent, or of the environment."""
        return str(self.agent.function or self.tools.environment).rpartition(":")[2]

    @property
    def episode_tokens(self) -> int:
        """Plans reserve memory for an agent's longest episode, so a long context gets no spare room."""
        return self.agent.max_tokens or max(self.context_length, min(4 * self.context_length, 2**14))

    @property
    def names_reward(self) -> bool:
        reward = self.reward
        return bool(reward.path or reward.config or reward.function or self.episodes_give_rewards)

    @property
    def reference_has_adapter(self) -> bool:
        return bool(self.lora.path) and self.lora.reference == "start" and not self.reference.is_named

    @property
    def importance_cap(self) -> float | None:
        is_off_policy = self.rollout.uses_queue or self.generation.uses_fp8
        corrects = is_off_policy and self.rollout.correct_stale_tokens
        return self.algorithm.importance_cap or (STALE_IMPORTANCE_CAP if corrects else None)

    @property
    def recomputes_logprobs(self) -> bool:
        return self.algorithm.recompute_logprobs or self.importance_cap is not None
