# The publications' settings; default.yaml explains the sections. Where a paper is silent, the
# value is its base algorithm's usual one. The algorithms' doc pages list every departure.

all:
  forecast_share: 0
  kappa: 1.0
  tail_means: false
  image_encoder: nature

policy-gradient:
  num_envs: 8
  rollout_steps: 256
  batch_size: 64
  activation: tanh
  adam_epsilon: 1.0e-5
  max_grad_norm: 0.5
  num_quantiles: 64

policy-gradient quantile-head:
  value_target: one_step

policy-gradient Ant:
  hidden_sizes: [512, 512]

# PPO's usual 3e-4 in batches of 64 moves so wide a policy too far for it to learn.
clipped:
  batch_size: 256
  learning_rate: 1.0e-4
  critic_learning_rate: 3.0e-4
  final_rate_share: 0.1
  initial_std: 0.6

trust-region:
  target_kl: 0.01
  critic_learning_rate: 1.0e-3
  batch_size: 128

single:
  rollout_steps: 5
  batch_size: 40
  n_epochs: 1
  learning_rate: 7.0e-4

q-learning:
  cut_traces: false
  ez_greedy: false
  num_envs: 1
  normalize_observations: false
  scale_returns: false
  learning_rate: 5.0e-5
  adam_epsilon: 3.125e-4
  sum_quantiles: true
  batch_size: 32
  learning_starts: 50_000
  target_update_interval: 10_000
  exploration_steps: 1_000_000
  eval_deterministic: false

q-learning scalar-head:
  learning_rate: 2.5e-4
  exploration_final_eps: 0.1
  eval_epsilon: 0.05

q-learning categorical-head:
  learning_rate: 2.5e-4

rainbow:
  learning_rate: 6.25e-5
  adam_epsilon: 1.5e-4
  learning_starts: 20_000
  target_update_interval: 8000
  double_q: true
  dueling: true
  n_step: 3
  priority: sampling
  priority_alpha: 0.5
  priority_beta: 0.4
  exploration: noisy
  weight_noise_steps: 1

categorical-head atari:
  v_min: -10
  v_max: 10

q-learning quantile-head:
  num_quantiles: 200

implicit-head:
  num_quantiles: 64
  num_acting_quantiles: 32

fqf-head:
  num_quantiles: 32
  fraction_optimizer: rmsprop
  fraction_learning_rate: 2.5e-9
  fraction_ent_coef: 0
  weight_targets: false

actor-critic:
  cut_traces: false
  num_envs: 1
  round_steps: 32
  normalize_observations: false
  learning_rate: 1.0e-4
  noise_std: 0.3
  train_freq: 1
  target_update_interval: 100

soft-actor-critic:
  cut_traces: false
  n_step_share: 1
  num_envs: 1
  round_steps: 8
  normalize_observations: false
  scale_returns: false
  train_freq: 1
  target_update_interval: 1
  polyak: 0.005
  initial_temperature: 1.0
  target_entropy: -1.0

tqc:
  hidden_sizes: [512, 512, 512]
  actor_sizes: [256, 256]
  num_critics: 5
  num_quantiles: 25
  truncated_share: 0.08

xqc:
  hidden_sizes: [512, 512, 512, 512]
  actor_sizes: [256, 256, 256, 256]
  batch_norm: true
  weight_norm: true
  num_atoms: 101
  scale_returns: true
  initial_temperature: 0.01
  target_entropy: -0.5
  final_rate_share: 0.1
  gradient_steps: 2
  policy_delay: 3
  round_steps: 6
  learning_starts: 5000
  gamma: 0.995

d4pg:
  n_step: 5
  priority: sampling
  priority_alpha: 1.0
  priority_beta: 1.0

demonstrations:
  priority: sampling
  learning_starts: 0

q-learning demonstrations:
  double_q: true
  dueling: true
  n_step: 10
  priority_alpha: 0.4
  priority_beta: 0.6
  exploration_steps: 1
  pretrain_updates: 750_000
  demo_margin: 0.8

baseline:
  initial_std: 0.2
  learning_starts: 0
  exploration_steps: 1

logs:
  holdout_fraction: 0.2
  learning_starts: 0

images:
  activation: relu
  hidden_sizes: [512]

minatar:
  hidden_sizes: [128]

atari:
  clip_rewards: true
  life_loss_ends_return: true
