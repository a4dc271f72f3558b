# One GPU samples while the other trains, so samples may be one step old.
inference:
  gpu_ids: 0
training:
  gpu_ids: 1
  defaults:
    lora: true
    learning_rate: 5e-5
    # 0 makes sampling wait for every step.
    max_staleness: 1
