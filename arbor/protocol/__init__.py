"""What the server and the trainer say to each other, and the sockets that carry it."""
