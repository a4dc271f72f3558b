"""What a model's name stands for: its files, its size, and who may use it."""
