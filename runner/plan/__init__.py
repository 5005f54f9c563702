"""Settles everything about a job before any row is computed. Writes nothing."""
