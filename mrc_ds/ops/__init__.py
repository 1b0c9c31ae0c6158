"""Fast operators on packed tokens, each beside its plain PyTorch twin."""
