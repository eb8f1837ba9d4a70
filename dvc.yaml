# image --VLM--> description --extractor--> concepts --classifier--> label
# `params` name keys of outputs/settings.yaml, which is params.yaml with the defaults applied.
stages:
  fingerprint:
    desc: Resolve the settings, and hash the installed code that each stage runs.
    cmd: sh pipelines/run fingerprint "$_" # the path of `dvc`, which identifies its environment
    always_changed: true
    outs:
      - outputs/fingerprints
      - outputs/settings.yaml

  prepare:
    desc: Read the annotations, hash the images and assign the splits.
    cmd: sh pipelines/run prepare
    deps:
      - outputs/fingerprints/prepare
      - data
      - concepts.yaml
    params:
      - outputs/settings.yaml: [data]
    outs:
      - outputs/prepared
      - outputs/sample

  plan:
    desc: Record whether SFT is enabled, and check the later stages' settings before training.
    cmd: sh pipelines/run plan
    deps:
      - outputs/fingerprints/plan
      - outputs/prepared/examples.parquet
    params:
      - outputs/settings.yaml: [training, grpo, judge, extractor, card]
    outs:
      - outputs/sft_wanted.json

  verbalize:
    desc: Write each annotation as sentences, in a new order for each epoch.
    cmd: sh pipelines/run verbalize
    deps:
      - outputs/fingerprints/verbalize
      - outputs/prepared
      - concepts.yaml
    params:
      - outputs/settings.yaml: [targets, sft.layout, sft.seed, sft.validation_images]
    outs:
      - outputs/targets.parquet

  validate:
    desc: Check the data and the targets. A failed check stops the pipeline here.
    cmd: sh pipelines/run validate
    deps:
      - outputs/fingerprints/validate
      - outputs/prepared
      - outputs/targets.parquet
      - concepts.yaml
    params:
      - outputs/settings.yaml: [checks, targets.order, sft.layout]
    outs:
      - outputs/checks/report.html
      - outputs/checks/passed

  train_sft:
    desc: Fine-tune the VLM to describe concepts, unless the mode is `rl`.
    cmd: sh pipelines/run train_sft
    deps:
      - outputs/fingerprints/train_sft
      - outputs/sft_wanted.json
      - outputs/checks/passed
      - outputs/prepared/examples.parquet
      - outputs/targets.parquet
    params:
      - outputs/settings.yaml: [vlm, image, augment, lora, sft]
    outs:
      - outputs/sft

  train_grpo:
    desc: Reward the VLM for each correct concept, unless the mode is `sft`.
    cmd: sh pipelines/run train_grpo
    deps:
      - outputs/fingerprints/train_grpo
      - outputs/checks/passed
      - outputs/sft
      - outputs/prepared/examples.parquet
      - concepts.yaml
    params:
      - outputs/settings.yaml: [training.mode, vlm, image, augment, lora, grpo, judge.model,
          judge.revision, judge.url, judge.threshold, judge.shortlist]
    outs:
      - outputs/grpo

  distil:
    desc: Build the extractor from the schema and the judgments made during GRPO.
    cmd: sh pipelines/run distil
    deps:
      - outputs/fingerprints/distil
      - outputs/grpo/verdicts.json
      - concepts.yaml
    params:
      - outputs/settings.yaml: [extractor, judge]
    outs:
      - outputs/extractor

  choose_adapter:
    desc: Select the adapter that does better on validation data, or the only one.
    cmd: sh pipelines/run choose_adapter
    deps:
      - outputs/fingerprints/choose_adapter
      - outputs/sft
      - outputs/grpo
      - outputs/extractor
      - outputs/prepared/examples.parquet
      - concepts.yaml
    params:
      - outputs/settings.yaml: [training, vlm, image, describe.readouts]
    metrics:
      - outputs/choice/metrics.json
    outs:
      - outputs/adapter
      - outputs/choice/choice.json

  describe:
    desc: Describe the images with each readout.
    cmd: sh pipelines/run describe
    deps:
      - outputs/fingerprints/describe
      - outputs/extractor
      - outputs/adapter
      - outputs/prepared/examples.parquet
      - concepts.yaml
    params:
      - outputs/settings.yaml: [vlm, image, describe]
    outs:
      - outputs/descriptions

  fit_classifier:
    desc: Fit the linear classifier on the training images' concepts.
    cmd: sh pipelines/run fit_classifier
    deps:
      - outputs/fingerprints/fit_classifier
      - outputs/extractor
      - outputs/descriptions
      - outputs/prepared/examples.parquet
      - concepts.yaml
    params:
      - outputs/settings.yaml: [classifier]
    outs:
      - outputs/classifier

  export:
    desc: Calibrate and gate each readout on validation data, and write the model directory.
    cmd: sh pipelines/run export
    deps:
      - outputs/fingerprints/export
      - outputs/extractor
      - outputs/adapter
      - outputs/classifier
      - outputs/descriptions
      - outputs/prepared/examples.parquet
      - concepts.yaml
    params:
      - outputs/settings.yaml: [vlm, image, describe.readouts, abstention, gate]
    outs:
      - outputs/model

  evaluate:
    desc: Report on the validation and test splits. Nothing is decided here.
    cmd: sh pipelines/run evaluate
    deps:
      - outputs/fingerprints/evaluate
      - outputs/model
      - outputs/descriptions
      - outputs/prepared/examples.parquet
    params:
      - outputs/settings.yaml: [card.subgroups]
    metrics:
      - outputs/evaluation/metrics.json
    outs:
      - outputs/evaluation/cases.json
      - outputs/evaluation/evidence.json
      - outputs/evaluation/figures.json
      - outputs/evaluation/plots

  register:
    desc: Register each content once, write its card, and make it `candidate` if it passes the gate.
    cmd: sh pipelines/run register
    always_changed: true # DVC cannot see the registry, which may have been wiped
    deps:
      - outputs/model
      - outputs/choice/choice.json
      - outputs/evaluation/metrics.json
      - outputs/evaluation/evidence.json
    params:
      - outputs/settings.yaml: [name, card]
    outs:
      - outputs/registered.json

  score:
    desc: Score a sample directory with the registered version, as a hospital would.
    cmd: sh pipelines/run score
    deps:
      - outputs/fingerprints/score
      - outputs/registered.json
      - outputs/sample
    outs:
      - outputs/scores

plots:
  - confusion:
      template: confusion
      x:
        outputs/evaluation/plots/labels.csv: actual
      y:
        outputs/evaluation/plots/labels.csv: predicted
      title: Held-out labels
  - reliability:
      template: linear
      x: confidence
      y:
        outputs/evaluation/plots/reliability.csv: accuracy
      title: Reliability of held-out labels
  - risk_coverage:
      template: linear
      x: coverage
      y:
        outputs/evaluation/plots/risk_coverage.csv: risk
      title: Wrong labels against the fraction of held-out images answered
  - interventions:
      template: linear
      x: corrections
      y:
        outputs/evaluation/plots/interventions.csv: [random, guided]
      x_label: mean corrections an image
      y_label: label accuracy
      title: Held-out label accuracy as groups are corrected
  - validation_loss:
      template: linear
      x: step
      y:
        outputs/sft/validation_loss.csv: loss
