# langcbm init DIR --table labels.csv

data:
  source: table
  file: labels.csv # in data/
  sheet: null # of an xlsx file; null for the fullest
  columns: # concepts.yaml names the concept columns, and all others are metadata
    image: image
    label: label
    split: null # holds train, validation or test
    patient: null # rows that share this value stay in one split
  seed: 0 # assigns splits only to rows that data/splits.json does not cover

image:
  size: 192

targets:
  max_images: 12000 # raise it for a large table, or with a GPU

lora: # the connector passes on fewer directions than the rank
  rank: 32
  alpha: 48

sft:
  probe_share: 0.5 # how far the language model follows the vision encoder's probe, from 0 to 1
  evaluations: 10 # a small table overfits early, so evaluate often
