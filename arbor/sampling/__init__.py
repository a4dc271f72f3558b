"""Generating completions: finding a model by name, running its inference workers, updating their weights."""
