"""Rolling tasks out and scoring them, for training and for evaluation."""
