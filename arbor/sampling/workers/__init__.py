"""The processes that sample: a pool of workers for each model, their router, and the engines."""
