"""The back end for OpenAI-compatible servers."""
