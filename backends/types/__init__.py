"""The records and protocols that the stages share. Imports no framework."""
