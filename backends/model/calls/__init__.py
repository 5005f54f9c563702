"""Parses tool calls from a model's text: the formats, their argument values, and which format a model uses."""
