"""Builds each row's prompt from its values, and tokenises it."""
