# The settings of `dvc repro`. An absent setting takes its default.
# docs/training.md, in LangCBM's repository, explains each one.

name: lines # the model's name in the MLflow registry

data:
  source: lines
  recipe: balanced # or `paper`, where under 1% of images hold a triangle
  train: 5600
  validation: 400
  test: 1000
  seed: 0

image:
  size: 128 # SmolVLM takes any multiple of 64; LLaVA only its own size
  crop: null # fraction of the shorter side to keep, centred; null keeps the whole image
  centred_positions: true # SmolVLM: give a small image the position embeddings of a large one's centre
  tower_layers: 8 # SmolVLM: how many of the vision encoder's lowest layers to keep; null for all

augment: # turn on only what cannot change a concept
  flip: false
  rotate: none # none, quarter or any
  shift: 0

targets:
  order: random # or fixed
  epochs: 30
  max_images: 5600 # training ends after `epochs` or this many images, whichever is first
  seed: 0

checks:
  min_examples: 5 # warn of a value or class with fewer training examples

vlm:
  base: HuggingFaceTB/SmolVLM-256M-Instruct # a Hugging Face name or a local directory
  revision: d039ab0d4b9311b617e8ffec1d06c8464364aeb3 # ignored for a directory
  prompt: Describe this image.

lora:
  rank: 16
  alpha: 32
  vision: all # which layers to adapt: all, attention, paper or none
  language: all
  connector: true

training:
  mode: sft # sft, rl or sft-then-rl
  comparison_images: 400 # sft-then-rl: validation images that choose the adapter; null for all

sft:
  layout: one-pass # or `sentences`, the paper's
  description_share: 0.25 # one-pass: fraction of each batch that also learns a whole description
  balance: 0.3 # one-pass: how much rare values are favoured, from 0 to 1
  tower_first: true # train the vision encoder alone on every image, and then the language model
  language_images: 1600 # tower_first: how many of those images the language model then learns from
  probe_share: 0 # tower_first, one-pass: how far the language model follows the vision encoder's probe, from 0 to 1
  optimizer: muon # or adamw
  learning_rate: 0.0005 # of the vision encoder and the connector
  language_learning_rate: 0.002
  weight_decay: 0
  schedule: linear # or cosine
  warmup: 0.03
  batch_size: 16 # for each device
  activation_checkpointing: false # slower, but a 7B model needs it
  evaluations: 4 # how often to measure validation loss and save a checkpoint
  validation_images: 192
  patience: 3 # stop after this many evaluations with no gain
  seed: 0

grpo: # sampling, penalty and optimiser are the paper's
  reward: judge # or `match`, which accepts only the schema's sentences
  epochs: 1
  max_images: 1600 # training ends after `epochs` or this many images, whichever is first
  generations: 4 # descriptions sampled for each image
  temperature: 0.7
  top_p: 0.85
  beta: 0.001 # weight of the KL penalty
  skip_ties: false # faster: no KL penalty for an image whose samples all get the same reward
  learning_rate: 0.00001
  weight_decay: 0
  schedule: cosine # or linear
  warmup: 0.03
  batch_size: 8 # images for each device
  activation_checkpointing: false # slower, but a 7B model needs it
  checkpoint_steps: 20
  seed: 1 # not `targets.seed`, or GRPO would start on the same images that SFT saw

judge: # reads sentences that match no concept exactly
  model: facebook/bart-large-mnli # a Hugging Face name or a local directory; with `url`, the server's name for it
  revision: d7645e127eaf1aefc7862fd59a17a5aa8558b8ce # ignored for a directory or a url
  url: null # an OpenAI-compatible server, up to /v1; its key is read from LANGCBM_JUDGE_API_KEY
  concurrency: 8 # requests in flight to that server
  threshold: 0.9 # minimum probability of a yes
  shortlist: true # ask only about groups that share a word with the sentence

extractor: # reads sentences that match no concept exactly
  kind: distilled # or `matching`, which leaves them unmatched, or `judge`, which asks it while scoring
  encoder: sentence-transformers/all-MiniLM-L6-v2 # a BERT model: a Hugging Face name or a local directory
  revision: 1110a243fdf4706b3f48f1d95db1a4f5529b4d41 # ignored for a directory
  layers: 4 # how many of its lowest layers to keep
  steps: null # batches of 32 sentences; null grows with the schema, from about 460 to 1,400
  learning_rate: 0.0004
  threshold: 0.8 # minimum probability of a claim
  seed: 0

describe:
  readouts: [one-pass-int8, one-pass, generate] # in order of preference
  train_images: 2000 # how many training images the classifier is fitted on; null for all

classifier:
  fit_on: corrected # predictions with some groups replaced by their annotations; or predicted, the paper's
  c: 1.0 # inverse strength of the L2 penalty
  balanced: false # weigh classes equally

abstention: # which images go to review; both are set on validation data
  max_error: 0.01 # fraction of wrong labels allowed among scored validation images
  unusual_share: 0.05 # fraction of ordinary images that may go to review as near-OOD outliers

card: # shown on each version's page in the MLflow UI
  intended_use: null # who may use the model, on what images, and for what decision
  subgroups: [] # columns of your table to report metrics by, such as [site, sex, scanner]

gate: # on validation data
  min_concept_macro_f1: 0.6
  min_balanced_accuracy: 0.6
  min_class_sensitivity: 0.1 # of every class that has enough validation images to measure it
  champion_margin: 0 # how far a version may fall below the champion
