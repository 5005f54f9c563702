"""One archive that tests and times rowmill on a GPU machine with no network."""
