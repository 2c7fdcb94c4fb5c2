"""What users do with modes: choose a strength, trace paths, tune and bootstrap."""
