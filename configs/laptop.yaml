# A machine with no NVIDIA GPU. Suits models of up to about 1B parameters.
inference:
  engine: builtin
training:
  defaults:
    # An adapter needs a fraction of the memory of full weights, and a higher rate.
    lora: true
    learning_rate: 1e-4
