# langcbm init DIR --preset lines
# The root params.yaml is written for this preset, so nothing else differs.

name: lines
