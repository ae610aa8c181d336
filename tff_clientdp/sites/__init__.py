"""Real sites, which train one model by posting masked shares to a store that they all reach."""
