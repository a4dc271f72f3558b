"""Between conversations and tokens: chat templates, the parsing of replies, and grammars."""
