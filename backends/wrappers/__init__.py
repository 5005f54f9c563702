"""Back ends made of other back ends."""
