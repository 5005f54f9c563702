"""The inference engine: the step loop, its schedulers, and the packed decoder."""
