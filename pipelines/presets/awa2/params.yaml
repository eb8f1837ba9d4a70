# langcbm init DIR --preset awa2 --data PATH [--concepts attributes.txt]
# These settings override those of ../table.

augment:
  flip: true
  shift: 0.05

vlm:
  prompt: Describe this animal.

lora: # 50 classes differ in up to 49 ways
  rank: 64
  alpha: 96

describe:
  readouts: [one-pass-int8, one-pass] # `generate` would write 85 sentences for each of 11,000 images
