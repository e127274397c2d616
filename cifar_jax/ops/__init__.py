"""Fast CPU forms of the layers' operations. Nothing here knows a net."""
