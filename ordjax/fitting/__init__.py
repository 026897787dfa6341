"""One fit: the wiring of a design to the engine, and what comes of it."""
