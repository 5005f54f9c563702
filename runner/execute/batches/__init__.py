"""Buys rows through a provider's Batch API, in a pass before the workers, which then answer from the stored replies."""
