"""Checks that Arbor computes, learns, fits and is fast on this machine. It downloads nothing.

python -m scripts.check_gpu

Each check is a process with a deadline. Without a GPU it uses the CPU, and smaller models.
"""
