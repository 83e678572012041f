env: stored_envs:Dot-v0
env_kwargs: {}
wrappers: []
action_masks:
pixels: false
steps: 700
seed: 0
horizon: 12
core: gated
device: auto
threads: 1
precision: auto
compile: auto
capture: true
envs: 1
env_processes: false
action_repeat: 1
prefill: 200
offline_updates:
steps_per_update: 4.0
ramp: 4000
ramp_peak: 1.0
average_rate: 0.01
model:
  state: 16
  latent: typed
  history: 3
  ridge: 1.0
  linear_plant: true
  keypoints: 2
  latents: 16
  classes: 4
  min_std: 0.03
  units: 32
  layers: 2
  critics: 2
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
  lr: 0.002
  optimizer: soap
transition:
  rho: 0.98
  form: diagonal
  metric: identity
  units: 16
  heads: 4
  percentile: 95.0
  beta: 1.0
  reach: 1.0
  penalty: 1.0
behavior:
  discount:
  view: 100
  view_stretch: 1.0
  gradient: dynamics
  clip: 3.0
  exploration: 0.5
  greedy: 0.0
  curiosity: 0.0
  caution: 0.0
  reference: false
  imitation: 0.0
  lam: 0.95
  min_horizon:
  entropy: 0.01
  target_entropy: -0.5
  temperature: 0.1
  softness: 1.0
  dream_noise: 0.3
  starts: 2
  replay_value: 0.3
  memory_decay: 0.2
  slow_rate: 0.3
  actor_lr: 0.003
  critic_lr: 0.003
replay:
  capacity: 100000
  batch: 24
  length: 4
  focus: 0.25
eval:
  episodes: 10
  every: 0
  stop_at:
  envs:
  max_steps: 10000
log:
  every: 1000
  diagnose_every: 5000
  media: false
  save_seconds: 60.0
