# The shapes of DreamerV3's size1m (Hafner et al., 2025), with learning rates to suit the wider networks.
threads: 0
horizon: 15
model:
  state: 512
  units: 64
  latent: categorical
  latents: 32
  classes: 4
  layers: 3
  critics: 1
  critic_memory: 64
  encoder_layers: 4
  decoder_layers: 3
  prior_layers: 2
  blocks: 8
  channels: 16
  bins: 255
  lr: 1e-3
transition: {units: 64}
behavior: {entropy: 3e-4, starts: 64, actor_lr: 3e-4, critic_lr: 1e-3}
replay: {batch: 16, length: 64}
