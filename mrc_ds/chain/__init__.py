"""The stages of a recipe, run here or through Slurm."""
