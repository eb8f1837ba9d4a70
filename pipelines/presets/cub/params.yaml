# langcbm init DIR --preset cub --data PATH
# These settings override those of ../table.

augment:
  flip: true
  shift: 0.05

vlm:
  prompt: Describe this bird.

targets:
  epochs: 10
  max_images: 12000 # all 200 classes need more, and a GPU

lora:
  alpha: 64

studies:
  images:
    train: null # the baselines keep 20 images of each class, which is most of them
