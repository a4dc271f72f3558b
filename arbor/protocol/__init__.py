"""What the server says to its trainers and trackers, and the sockets that carry it."""
