"""One fit: the slot_jacobian of a design to the engine, and what comes of it."""
