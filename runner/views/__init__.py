"""Reads output folders back: their state, their rows and their grades."""
