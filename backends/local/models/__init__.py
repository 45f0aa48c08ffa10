"""Language models, the search models, and their downloads."""
