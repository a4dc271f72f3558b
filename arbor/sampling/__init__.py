"""From a model's name and some messages to tokens: templates, workers and policy versions."""
