"""The RL, as functions of their arguments alone. Nothing here knows of a run, a socket or a database."""
