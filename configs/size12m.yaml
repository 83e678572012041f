# The shapes of DreamerV3's size12m (Hafner et al., 2025), with learning rates to suit the wider networks.
threads: 0
horizon: 15
model:
  state: 2048
  units: 256
  latent: categorical
  latents: 32
  classes: 16
  layers: 3
  critics: 1
  critic_memory: 256
  encoder_layers: 4
  decoder_layers: 3
  prior_layers: 2
  blocks: 8
  channels: 64
  bins: 255
  lr: 3e-4
transition: {units: 256}
behavior: {entropy: 3e-4, starts: 64, actor_lr: 1e-4, critic_lr: 3e-4}
replay: {batch: 16, length: 64}
