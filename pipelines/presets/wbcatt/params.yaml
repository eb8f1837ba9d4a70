# langcbm init DIR --preset wbcatt --data PATH

name: wbcatt

data:
  source: wbcatt
  seed: 0 # assigns splits only to rows that data/splits.json does not cover

image:
  size: 192
  crop: 0.58 # the cell is in the centre of each image

augment: # a blood film has no fixed orientation
  flip: true
  rotate: any
  shift: 0.03

vlm:
  prompt: Describe this cell.

targets:
  epochs: 4
  max_images: null

lora: # the connector passes on fewer directions than the rank, and these concepts have 20
  rank: 32
  alpha: 48
