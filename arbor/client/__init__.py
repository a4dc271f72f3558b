"""The Python client. It speaks only HTTP."""
