"""From records to examples: mending them, settling their labels, and pairing them with translations."""
