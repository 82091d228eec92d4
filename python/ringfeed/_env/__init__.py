"""`VectorEnv`, and the workers that run Python environments."""
