"""Measures rollbacks and `learning_rate="auto"` on a real model: `python -m scripts.steering`."""
