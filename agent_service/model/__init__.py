"""Everything between the loop and a model provider."""
