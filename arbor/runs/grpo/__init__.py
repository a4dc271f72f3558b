"""Runs that take scored groups of rollouts, and train on them with GRPO."""
