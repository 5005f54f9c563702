"""Other engines, each run in a process of its own. A module takes a JSON file of work, and prints a JSON report."""
