"""Turning conversations into tokens and back: chat templates, the parsing of replies, and grammars."""
