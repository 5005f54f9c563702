"""Back ends that wrap other back ends."""
