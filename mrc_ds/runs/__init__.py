"""The stored formats of a run's folder, and tables of scores."""
