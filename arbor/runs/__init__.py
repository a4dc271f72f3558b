"""A run's life: its record, its phases, the loop that trains it, and its recovery from a dead trainer."""
