"""An output folder: writing its parts, its manifest and its report, and reading them back."""
