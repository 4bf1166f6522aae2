format: 1
run_dir: run
iterations: 4
batch_size: 4
tokens_per_iteration: null
context_length: 1024
max_prompt_length: null
seed: 0
dtype: float32
actor:
  path: null
  config:
    model_type: llama
    num_hidden_layers: 1
    hidden_size: 8
    intermediate_size: 8
    num_attention_heads: 4
    num_key_value_heads: 2
    vocab_size: 257
    max_position_embeddings: 16384
    tie_word_embeddings: true
    bos_token_id: 256
    eos_token_id: 256
reference:
  path: null
  config: null
critic:
  path: null
  config: null
reward:
  path: null
  config: null
  function: null
  weights: null
  model_weight: 1.0
  label: null
  timeout_seconds: 60.0
  workers: 2
  trial: true
  error_score: null
algorithm:
  name: sft
  file: null
  options: {}
  minibatches: 1
  group_size: 1
  kl_coef: 0.0
  kl_target: null
  kl_horizon: 10000
  clip: 0.2
  clip_high: null
  value_clip: 0.2
  reward_clip: null
  gamma: 1.0
  gae_lambda: 0.95
  whiten_advantages: true
  divide_by_deviation: true
  loss_mean: token
  beta: 0.1
data:
  path: null
  eval_path: null
  split: train
  eval_split: test
  subset: null
  prompt_key: null
  completion_key: null
  chosen_key: chosen
  rejected_key: rejected
  label_key: null
  chat: false
  chat_template: null
  encoding: null
  delimiter: null
  overlong: refuse
  shuffle: true
  synthetic: false
generation:
  max_new_tokens: null
  temperature: 1.0
  top_k: 0
  top_p: 1.0
  ignore_eos: false
  plain_sampling: false
optimizer:
  lr: 0.02
  critic_lr: null
  beta1: 0.9
  beta2: 0.999
  eps: 0.0001
  weight_decay: 0.0
  max_grad_norm: 1.0
  warmup_updates: 0
  decay: constant
  final_lr_ratio: 0.0
cluster:
  launcher: local
  nodes: 1
  devices_per_node: 2
  device: cpu
  device_memory_gb: null
  usable_memory: 0.9
  hardware: null
  partition: null
  cpu_partition: null
  account: null
  qos: null
  constraint: null
  gpu_request: gres
  gpu_type: null
  time_minutes: 240
  signal_seconds: 120
  allocation: auto
  template_dir: null
  python: null
  environment: {}
  site: {}
  profile:
    partition: null
    account: null
    qos: null
    constraint: null
    gpu_request: null
    memory_gb: null
    time_minutes: null
    cpus_per_task: null
    directives: {}
  search:
    partition: null
    account: null
    qos: null
    constraint: null
    gpu_request: null
    memory_gb: null
    time_minutes: null
    cpus_per_task: null
    directives: {}
  execute:
    partition: null
    account: null
    qos: null
    constraint: null
    gpu_request: null
    memory_gb: null
    time_minutes: null
    cpus_per_task: null
    directives: {}
plan:
  name: symmetric
  file: null
  seconds: 30.0
  early_stop: true
  seed: 0
  tp: 2
  pp: 1
  micro_batches: 1
  recompute: false
profile:
  cache_dir: profiles
checkpoint:
  every: 2
  keep: 2
evaluation:
  every: 10
logging:
  samples: 64
  tensorboard: false
  wandb_project: null
  wandb_mode: offline
runtime:
  stuck_seconds: null
  silence_seconds: 60.0
  startup_seconds: 3600.0
