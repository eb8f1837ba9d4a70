"""Readers that convert downloaded public datasets into rows of a project's table."""
