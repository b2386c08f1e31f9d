# Tuned to learn well on a CPU. A section applies when all the tags in its name do, `a|b` is either
# tag, and later sections override. The tags are an algorithm, its family, its policy step, its head,
# the kind of actions, the family of environments, `images`, `tabular` for observations that are all
# categories, `one-category` for those that are a single one, `many-actions` for 8 to 256 choices
# without masks or images, `in-jit` for a simulator in JAX, `actors`, `demonstrations`, `baseline`,
# `logs`, `memory`, `undiscounted` for γ = 1, `risk` for any measure but the mean, and `budget` for
# its episode scope. A family ignores the settings that it lacks.

# Action gaps are usually small beside the return's noise. The entropy bonus is in units of the
# advantages' measured spread, so the policy stays wide for as long as its noise costs little.
policy-gradient:
  num_envs: 16
  rollout_steps: 32
  batch_size: 128
  grow_rollouts: true
  hidden_sizes: [64, 64]
  layer_norm: true
  normalization_window: 0.05  # an untrained policy may let a stock or a queue grow without bound
  final_rate_share: 0.05
  learning_rate: 1.0e-3
  critic_learning_rate: 1.0e-3
  max_grad_norm: 10
  min_gae_lambda: 0.85
  ent_coef: 0.05
  ent_decay: true
  initial_std: 0.6

policy-gradient continuous:
  rollout_steps: 64

policy-gradient many-actions:
  smooth_actions: true
  ent_coef: 0.1

policy-gradient mujoco:
  activation: tanh
  layer_norm: false
  normalization_window: 1
  grow_rollouts: false
  min_gae_lambda: null
  ent_coef: 0
  learning_rate: 4.0e-4
  batch_size: 256
  gamma: 0.995
  rollout_steps: null
  gae_lambda: null
  initial_std: null

policy-gradient mujoco|actors|in-jit:
  overlap: true

trust-region:
  target_kl: 0.01
  overlap: false  # its step size is constant, so lag correction would keep cutting its traces

single:
  overlap: false
  rollout_steps: 8
  n_epochs: 4  # the critic's; with one, it lags too far behind the policy
  critic_learning_rate: 2.0e-3

single continuous:
  learning_rate: 5.0e-4
  initial_std: 0.4  # it decays slowly, and a large std pulls the mean toward the bounds

single mujoco:
  rollout_steps: 32
  learning_rate: 2.0e-3
  target_kl: 0.005

q-learning:
  hidden_sizes: [128, 128]
  layer_norm: true
  learning_rate: 1.0e-3
  final_rate_share: 0.05
  batch_size: 64
  buffer_size: 200_000
  n_step: 3
  dueling: true
  target_update_interval: 256
  exploration_fraction: 0.15
  exploration_final_eps: 0.02

# With near-constant returns, the quantile loss would leave the last hidden layer's units dead.
q-learning quantile-head:
  head_norm: true
  weight_norm: true

# With those, a narrow network rarely learns a useful recurrent state.
q-learning memory quantile-head:
  head_norm: false
  weight_norm: false

q-learning implicit-head|fqf-head:
  hidden_sizes: [128, 64, 64]
  num_quantiles: 16
  num_cosines: 32

rainbow:
  double_q: true
  priority: sampling
  exploration: noisy

actor-critic:
  num_envs: 4
  layer_norm: true
  learning_rate: 5.0e-4
  critic_learning_rate: 1.0e-3
  final_rate_share: 0.1
  batch_size: 128
  train_freq: 2
  round_steps: 32
  target_update_interval: 1
  polyak: 0.02
  policy_delay: 2

actor-critic mujoco:
  learning_starts: 10_000
  gamma: 0.995
  target_noise: 0.2
  num_atoms: 101
  final_rate_share: 0.02

soft-actor-critic:
  num_envs: 2
  layer_norm: true
  learning_rate: 1.5e-3
  final_rate_share: 0.1
  batch_size: 128
  train_freq: 1
  round_steps: 16
  target_update_interval: 1
  polyak: 0.02
  policy_delay: 2

soft-actor-critic mujoco:
  learning_starts: 5000
  gamma: 0.995  # at 0.99, a Hopper trades a fall for speed
  initial_horizon_share: 0.25
  final_rate_share: 0.02

tqc:
  num_quantiles: 25
  truncated_share: 0.08

xqc:
  hidden_sizes: [128, 128, 128]
  weight_norm: true
  optimizer: soap
  num_atoms: 101
  n_step: 3

d4pg:
  n_step: 3
  priority: sampling
  priority_alpha: 0.3
  priority_beta: 0.4

images:
  image_encoder: strips
  activation: relu
  layer_norm: true
  hidden_sizes: [256, 128]

q-learning images:
  head_norm: true
  weight_norm: true
  num_envs: 16
  learning_rate: 5.0e-4
  batch_size: 32
  learning_starts: 5000
  target_update_interval: 1000
  exploration_final_eps: 0.01
  weight_noise_steps: 1  # in a game, one noise sample repeats one action until it is resampled

# The last layer runs once for each level.
q-learning images implicit-head|fqf-head:
  hidden_sizes: [256, 128, 64]

minatar:
  hidden_sizes: [128, 64]

q-learning minatar:
  image_encoder: pooled
  learning_rate: 1.0e-3
  target_update_interval: 500

atari:
  clip_rewards: true
  life_loss_ends_return: true

q-learning atari:
  n_step: 5
  buffer_size: 250_000
  exploration_fraction: 0.06
  eval_deterministic: false

# A rarely tried action lags behind in a table, where states do not generalize, and keeps a wide
# distribution, which a risk-averse agent avoids. Either way it would never be selected.
q-learning tabular|risk:
  exploration_fraction: 0.5
  exploration_final_eps: 0.1

# Longer n-step windows and priorities would put exploratory losses into the optimized tail. An
# entropy bonus would count towards the budget, and dropped atoms would reshape the tail.
risk:
  exponential_tail: true
  n_step: 1
  priority: uniform
  backup_entropy: false
  truncated_share: null
  initial_horizon_share: 1
  ent_coef: 0.1  # or the policy that suits a high budget crowds out the one for a low budget

policy-gradient mujoco risk|memory:
  activation: relu
  layer_norm: true

policy-gradient risk continuous:
  ent_coef: 0  # where trading costs something, so does noise

budget:
  life_loss_ends_return: false

# These runs are short, and a tail needs many episodes.
q-learning|actor-critic|soft-actor-critic budget:
  forecast_share: 0.2

actor-critic budget:
  hidden_sizes: [128, 128]
  learning_rate: 2.0e-3
  critic_learning_rate: 3.0e-3
  final_rate_share: 0.02
  noise_std: 0.4

d4pg|xqc budget:
  head: quantile  # an even support widens the return at every step, and blurs the budget's edge

# Only the few best actions compete, and each needs many samples to average out return variance.
q-learning many-actions undiscounted|risk:
  head_norm: false  # the norms would undo the decay
  weight_norm: false
  smooth_actions: true
  exploration_rank_power: 1
  exploration_final_eps: 0.5
  n_step: 1
  buffer_size: 400_000
  batch_size: 256
  train_freq: 16
  round_steps: 256
  target_update_interval: 512
  learning_rate: 3.0e-3
  weight_decay: 0.2

policy-gradient undiscounted:
  gae_lambda: null
  min_gae_lambda: null

# The clone's states are those that matter, so their statistics need not fade.
baseline:
  normalization_window: 1
  initial_std: 0.2
  learning_starts: 0
  exploration_steps: 1
  exploration_final_eps: 0.05

demonstrations:
  priority: sampling
  priority_beta: 0.4
  learning_starts: 0
  exploration_steps: 1

clipped memory|baseline:
  learning_rate: 3.0e-4

# Steps of one sequence are correlated, so batches are larger and fewer.
q-learning memory:
  batch_size: 256
  train_freq: 16
  round_steps: 128

actor-critic|soft-actor-critic memory:
  hidden_sizes: [128, 128]
  batch_size: 256
  train_freq: 4

# A longer window would learn the return of the behavior policy.
logs:
  forecast_share: 0
  holdout_fraction: 0.2
  learning_starts: 0
  n_step: 1
  priority: uniform
  batch_size: 256

q-learning logs:
  head_norm: false
  weight_norm: false
  demo_loss: conservative
  demo_coef: 3.0e-3
  dueling: false  # or an action that was never logged would rise as the logged ones fall
  learning_rate: 1.0e-3
  weight_decay: 0.2
  exploration_steps: 1
  exploration_final_eps: 0.05

q-learning logs images:
  head_norm: true
  weight_norm: true

q-learning logs many-actions:
  demo_coef: 3.0e-4
  smooth_actions: true

# Its cross-entropy is the larger loss, and would dominate so small a penalty.
q-learning logs many-actions categorical-head:
  demo_coef: 3.0e-3

# States do not generalize here, so the value of a rarely logged action is mostly noise.
q-learning logs one-category:
  min_visits: 10
  demo_coef: 0

actor-critic logs:
  batch_size: 128
  demo_coef: 2.0
  target_noise: 0.2

soft-actor-critic logs:
  demo_coef: 0.5
  backup_entropy: false
