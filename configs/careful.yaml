# Applied to a run that starts from logs or a teacher. Its plant must not be probed, and may have dead time.
# Logged actions barely vary, so their effect is learned through long rollouts, and less through the critic.
horizon: 25
model: {ridge: 0, critics: 1, layer_norm: false}
replay: {batch: 32, length: 8, recency: 0}
behavior:
  exploration: 0
  entropy: 0
  reference: true
  caution: 30
  imitation: 0.1
  lam: 0.95
  clip: 3
  memory_decay: 0
  actor_lr: 7e-4
