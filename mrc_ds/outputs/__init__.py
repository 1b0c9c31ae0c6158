"""What a model gives: the span, the kind of answer, the parts, and users' own. Importing these loads no torch."""
