"""What separate processes must agree on: messages, the sockets that carry them, and the names of files."""
