# langcbm init DIR --preset isic --data PATH --concepts concepts.csv
# These settings override those of ../table.

augment: # a lesion has no fixed orientation
  flip: true
  rotate: quarter

vlm:
  prompt: Describe this skin lesion.

classifier:
  balanced: true # weigh classes equally, since most lesions are benign
