"""`output.publish`: makes a Delta or Iceberg table equal to a finished output, in one commit."""
