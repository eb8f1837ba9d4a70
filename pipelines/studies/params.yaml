# The settings of the studies, which also read the project's params.yaml.
# An absent setting takes its default.

baselines: # docs/research.md; images, LoRA and optimiser are those of LangCBM's own training
  backbone: vlm # or resnet
  learning_rate: 0.0005 # of the vision encoder's adapter
  resnet:
    model: microsoft/resnet-50 # a Hugging Face name or a local directory
    revision: 34c2154c194f829b11125337b98c8f5f9965ff19 # ignored for a directory
    learning_rate: 0.0001
  frozen: false # true trains heads alone, on cached features: far cheaper, and weaker
  sample_images: 600 # training images on which heads are initialized and second stages fitted; null for all
  joint_concept_weight: 0.01
  cem_concept_weight: 5

clip: # the baseline `zero-shot-clip`
  model: google/siglip-base-patch16-224 # a Hugging Face name or a local directory
  revision: 7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed # ignored for a directory
  prompts: ["a photo of a {class}."]
  names: {} # words for labels that are codes, such as `mel: melanoma`

studies: # docs/research.md; a plain `dvc repro` runs none
  seeds: [0] # Table 1, Figure 2, policies and leakage; each is added to the seeds in the project's params.yaml
  variant_seeds: [0] # the other studies
  images: # the most that are read of each split; null for all
    train: 600 # to fit the classifier; keep it equal to `baselines.sample_images`
    validation: 400
    test: 1000 # 0 keeps the test split unread
  generate_images: # the same, in a study where some model is read with `generate`
    train: 300
    validation: 100
    test: 300
  models: [black-box, cbm-independent, cbm-sequential, cbm-sequential-hard, cbm-joint, cem, prob-cbm, hard-ar, zero-shot-clip, sft] # Table 1, Figure 2 and leakage; zero-shot-vlm is slow on a CPU
  variants: [zero-shot-vlm, fixed-order, random-order, sft, sft/generate, rl, sft-then-rl] # Table 2
  modes: [sft/generate, rl, sft-then-rl] # Figures 3 and 4
  warm_up_epochs: null # the SFT before RL; null starts from the `sft` adapter
  prompts: [] # candidates to try beside `vlm.prompt`
  corrupted_models: [sft, cbm-independent, cbm-sequential] # Figure 5
  corruption: [0, 0.5, 0.75, 1] # fractions of the training annotations that become noise
  policies: [random, uncertainty, expected-change, triage, oracle]
  expert_accuracies: [1, 0.9, 0.75]
  reread_images: 200 # validation images that are read again after corrections
