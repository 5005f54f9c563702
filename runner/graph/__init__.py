"""Jobs of several steps, and a matrix of jobs. Each step and combination is an ordinary job in a folder of its own."""
