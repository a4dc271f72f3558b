"""Saving, listing and expiring checkpoints, and starting a run from one."""
