# langcbm init DIR --preset derm7pt --data PATH
# These settings override those of ../table.

image:
  size: 256 # the criteria are fine structures; SmolVLM takes any multiple of 64

augment: # a lesion has no fixed orientation
  flip: true
  rotate: quarter

vlm:
  prompt: Describe this skin lesion.

targets:
  max_images: 6000 # training ends after `epochs` or this many images, whichever is first

classifier:
  balanced: true # weigh classes equally, since over half of the lesions are nevi

card:
  subgroups: [sex, location]
