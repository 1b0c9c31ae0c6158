"""From examples to windows: tokens, segments, and the cache that holds them."""
