"""The single code path from an image file to a model's input pixels."""
