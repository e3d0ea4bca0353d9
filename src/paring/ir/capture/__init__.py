"""Finding a model's structure by data flow, and checking each find with numbers."""
