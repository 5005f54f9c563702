"""Output processors: they turn a task's requests into sequences, and a decoder's outputs into results."""
