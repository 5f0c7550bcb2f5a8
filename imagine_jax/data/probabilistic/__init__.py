"""Problems with ground truth for probabilistic models, for the recipe `consensus`."""
