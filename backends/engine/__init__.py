"""What runs a model over many rows: the loop, its schedulers and the packed decoder."""
