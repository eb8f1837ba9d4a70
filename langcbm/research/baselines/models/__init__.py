"""One module for each trained baseline. Each takes features from any vision encoder."""
