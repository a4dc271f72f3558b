"""What a model's name stands for, and its text: chat templates, and the parsing of replies."""
