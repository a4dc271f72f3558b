# Eight GPUs, for a model that one cannot train.
inference:
  gpu_ids: [0, 1, 2, 3]
  # One worker on all four. A model that fits one GPU samples faster with 1.
  tensor_parallel: 4
training:
  gpu_ids: [4, 5, 6, 7]
  # Each rank holds a quarter of the model.
  fsdp: true
  defaults:
    lora: true
    learning_rate: 5e-5
