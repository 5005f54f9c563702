"""What a task asks of a decoder, and makes of its answers."""
