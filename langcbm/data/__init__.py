"""Convert annotated images into the prepared examples, their splits and the training targets."""
