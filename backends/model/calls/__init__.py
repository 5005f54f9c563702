"""Tool calls as models write them: the formats, the values of their arguments, and which format a model has."""
