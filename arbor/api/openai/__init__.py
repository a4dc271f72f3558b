"""The routes that imitate OpenAI's Chat Completions, Completions, Responses and model list."""
