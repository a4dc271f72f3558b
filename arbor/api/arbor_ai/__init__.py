"""The protocol that Arbor replaces: arbor-ai 0.1's REST calls, as DSPy 2.6 makes them, and its 0.2 client.

Those clients use the same GRPO routes as any other. This folder holds all that they need beyond that.
"""
