"""From an image to a description: the VLM's architectures, readouts and back ends."""
