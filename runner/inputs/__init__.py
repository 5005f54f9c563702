"""Finds the input files, counts their rows and reads them."""
