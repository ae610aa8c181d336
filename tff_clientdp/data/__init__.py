"""Who holds which examples: the population and its loaders."""
