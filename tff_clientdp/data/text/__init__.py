"""Text as tokens, for language models."""
