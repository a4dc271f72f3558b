"""Starting, watching and stopping child processes, and deciding which devices each gets."""
