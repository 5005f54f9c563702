"""Jinja under a budget of steps, size and time, for the templates of jobs and of models."""
