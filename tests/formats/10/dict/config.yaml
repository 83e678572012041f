env: stored_envs:Panel-v0
env_kwargs: {}
wrappers: []
action_masks: true
pixels: false
steps: 200
seed: 0
horizon: 3
core: gated
device: auto
threads: 1
precision: auto
compile: auto
capture: true
envs: 1
env_processes: false
action_repeat: 1
prefill: 100
offline_updates:
steps_per_update: 20.0
ramp: 0
ramp_peak: 1.0
average_rate: 0.01
model:
  state: 8
  latent: typed
  history:
  history_decay: 0.98
  ridge: 1.0
  linear_plant: true
  keypoints: 12
  latents: 4
  classes: 4
  min_std: 0.03
  units: 8
  layers: 1
  critics: 2
  critic_memory: 24
  encoder_layers: 1
  decoder_layers: 0
  prior_layers: 1
  layer_norm: true
  blocks: 1
  channels: 2
  bins: 1
  readout: relative
  reconstruction: 100.0
  reward: 10.0
  memory: 3.0
  free_nats: 1.0
  representation: 0.1
  lr: 0.003
  optimizer: soap
transition:
  rho: 0.98
  form: diagonal
  metric: identity
  units: 8
  heads: 4
  percentile: 95.0
  beta: 1.0
  reach: 1.0
  penalty: 1.0
behavior:
  discount:
  view: 100
  imagination: 1.0
  model_error_tolerance: 1.5
  lam:
  starts: 1
  replay_value: 1.0
  pessimism: 0.0
  entropy: 0.01
  target_entropy: -0.5
  discrete_entropy: 0.4
  entropy_rate: 0.02
  epsilon: 0.1
  clip:
  exploration: 0.5
  exploration_steps: 300
  caution: 0.0
  reference: false
  imitation: 0.0
  memory_decay: 0.4
  slow_rate: 0.3
  actor_lr: 0.003
  critic_lr: 0.006
  rate_decay_updates: 300
  min_rate_factor: 0.25
replay:
  capacity: 1000000
  batch: 4
  length: 8
  focus: 0.25
  recency: 1.0
eval:
  episodes: 2
  every: 0
  env:
  env_kwargs: {}
  stop_at:
  envs:
  max_steps: 100
log:
  every: 50
  diagnose_every: 100
  media: false
  save_seconds: 60.0
