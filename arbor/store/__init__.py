"""Everything that outlives the server: one SQLite database and folders of weights."""
