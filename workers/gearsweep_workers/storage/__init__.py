"""Storage formats: their names, their recipes, and how to carry a recipe out."""
