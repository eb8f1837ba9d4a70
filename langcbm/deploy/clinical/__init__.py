"""Results in the formats of hospital systems."""
