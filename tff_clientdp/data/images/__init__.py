"""Public image data sets: fetched, read, and dealt to simulated clients."""
