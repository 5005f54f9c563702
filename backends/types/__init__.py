"""Records and protocols shared by the runner, the engine and the back ends. Imports no framework."""
