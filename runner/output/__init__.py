"""The output folder: its layout, its parts, and reading them back."""
