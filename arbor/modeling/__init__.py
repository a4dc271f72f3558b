"""The tensor code that the trainer and the built-in worker share."""
