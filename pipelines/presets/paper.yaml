# langcbm init DIR --preset NAME --recipe paper
# The paper's settings, for GPUs. They override the preset's. None has been run at this size.

image:
  size: 336 # LLaVA takes no other

augment: # the paper names none
  flip: false
  rotate: none
  shift: 0

targets:
  epochs: 20 # an upper limit: SFT stops once validation loss does not fall
  max_images: null # or end training after this many images

vlm:
  base: llava-hf/llava-1.5-7b-hf
  revision: b234b804b114d9e37bb655e11cbbb5f5e971b7a9

lora:
  rank: 128
  alpha: 256
  vision: paper
  language: paper
  connector: false

training:
  mode: sft # for the paper's best model, sft-then-rl with `targets.epochs` at 0.1

sft:
  layout: sentences # or `one-pass`, which is not the paper's
  tower_first: false
  optimizer: adamw # or muon
  learning_rate: 0.0002 # of the vision encoder
  language_learning_rate: 0.0002
  weight_decay: 0.001
  schedule: cosine # or linear
  batch_size: 8
  activation_checkpointing: true
  evaluations: 20 # how often to measure validation loss and save a checkpoint
  validation_images: 1200

grpo:
  max_images: null
  activation_checkpointing: true

judge:
  model: meta-llama/Llama-3.2-3B-Instruct # needs a Hugging Face account that has accepted its licence
  revision: 0cb88a4f764b7a12671c53f0838cd831a0843b95
  threshold: 0.5
  shortlist: false

describe:
  readouts: [generate] # in order of preference
  train_images: null

classifier:
  fit_on: predicted # or `corrected`, which is not the paper's
  balanced: false # weigh classes equally

baselines:
  learning_rate: 0.0002
  sample_images: null

studies:
  seeds: [0, 1, 2]
  variant_seeds: [0, 1, 2]
  warm_up_epochs: 0.1
  images: {train: null, validation: null, test: null}
  generate_images: {train: null, validation: null, test: null}
  models: [black-box, cbm-independent, cbm-sequential, cbm-joint, cem, prob-cbm, hard-ar, zero-shot-vlm, zero-shot-clip, sft, sft-then-rl]
  variants: [zero-shot-vlm, fixed-order, sft, rl, sft-then-rl] # here `sft` has the paper's layout
