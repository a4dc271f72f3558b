"""Aliases: stable model names over fixed weights, which are promoted and rolled back."""
