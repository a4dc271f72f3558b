"""Estimates whether a training run fits in memory, and chooses the settings that its user left unset."""
