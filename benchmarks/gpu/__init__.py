"""The packed engine on a GPU: whole jobs, against other engines and against what the hardware allows."""
