# langcbm init DIR --preset isic|derm7pt --data PATH --recipe paper

vlm:
  base: ../llava-med # made by `langcbm convert microsoft/llava-med-v1.5-mistral-7b ../llava-med`
  revision: null

clip:
  model: microsoft/BiomedCLIP-PubMedBERT_256-vit_base_patch16_224 # needs the `clip` extra
  revision: 9f341de24bfb00180f1b847274256e9b65a3a32e
