# Four workers behind the router, and four trainer ranks. With long completions sampling takes
# most of the time: give it six GPUs.
inference:
  gpu_ids: [0, 1, 2, 3]
  # 2 would make two workers of two GPUs each, for a model that needs them.
  tensor_parallel: 1
  # Any of SGLang's flags.
  # args: [--max-running-requests, 512]
training:
  # Each rank holds the whole model.
  gpu_ids: [4, 5, 6, 7]
  defaults:
    lora: true
    learning_rate: 5e-5
