"""What users can set: the server's config file and the options of a run."""
