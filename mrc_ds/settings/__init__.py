"""The typed settings, and reading them from flags and YAML."""
