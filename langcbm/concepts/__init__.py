"""The concept schema, its statements, and the claims that statements make."""
