"""From a row's values to what the model sees."""
