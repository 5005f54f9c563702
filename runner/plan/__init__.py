"""Plans a model's job: binds it to its input, resolves its model, and decides its parts. Writes nothing."""
