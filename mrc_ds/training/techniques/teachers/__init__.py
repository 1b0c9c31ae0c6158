"""What distillation needs before training: `teacher.py` finds a teacher, `cache.py` has it read the data once, and
`opinions.py` says what is kept of that."""
