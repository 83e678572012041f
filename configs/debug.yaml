# Runs every part in a few seconds. It does not learn.
steps: 200
prefill: 100
steps_per_update: 20
ramp: 0
horizon: 3
model: {state: 8, latents: 4, units: 8, layers: 1, channels: 2}
transition: {units: 8}
replay: {batch: 4, length: 8}
eval: {episodes: 2, every: 0, max_steps: 100}
log: {every: 50, diagnose_every: 100}
