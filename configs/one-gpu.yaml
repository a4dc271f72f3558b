# The trainer and the worker share one GPU. Arbor splits its memory from the model's size, and
# has SGLang give up its cache during each step if both do not fit at once. If that is not enough,
# the built-in worker samples, on the same copy of the weights as the trainer.
inference:
  gpu_ids: 0
  # For an SGLang that lives in another environment:
  # command: [/opt/sglang/bin/python, -m, sglang.launch_server]
training:
  gpu_ids: 0
  defaults:
    lora: true
    learning_rate: 5e-5
