"""Holds finished tables against their model and one another, and exports them."""
