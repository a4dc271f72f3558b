"""Whether a run fits, and the settings that its user left unset. Every figure of memory is an estimate."""
