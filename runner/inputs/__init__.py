"""The input of a job: listing its files, scanning them for rows and types, and reading them in splits."""
