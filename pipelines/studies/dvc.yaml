# The paper's experiments, which a plain `dvc repro` does not run. See docs/research.md.
#   dvc repro pipelines/studies/dvc.yaml:table1   # one study
#   dvc repro pipelines/studies/dvc.yaml          # all of them, and then the report
# Runs are shared through outputs/studies/cache, so a stage that reruns trains only what is new.
# Results stay out of DVC's cache, or `dvc pull` would fail on each study that was never run.
stages:
  table1:
    desc: Compare LangCBM with the baselines, as in the paper's Table 1.
    wdir: ../..
    cmd: sh pipelines/run studies/table1
    deps:
      - outputs/fingerprints/studies/table1
      - outputs/checks/passed
      - outputs/prepared/examples.parquet
      - concepts.yaml
    params:
      - outputs/settings.yaml: [vlm, image, augment, lora, targets, sft, grpo, judge, extractor,
          classifier, baselines, clip, studies.images, studies.generate_images, studies.seeds,
          studies.models, studies.warm_up_epochs]
    outs:
      - outputs/studies/table1.json: {cache: false}

  table2:
    desc: Compare the ways to train LangCBM, as in the paper's Table 2.
    wdir: ../..
    cmd: sh pipelines/run studies/table2
    deps:
      - outputs/fingerprints/studies/table2
      - outputs/checks/passed
      - outputs/prepared/examples.parquet
      - concepts.yaml
    params:
      - outputs/settings.yaml: [vlm, image, augment, lora, targets, sft, grpo, judge, extractor,
          classifier, baselines, clip, studies.images, studies.generate_images,
          studies.variant_seeds, studies.variants, studies.warm_up_epochs]
    outs:
      - outputs/studies/table2.json: {cache: false}

  prompts:
    desc: Train with each candidate prompt, and choose among them on validation data.
    wdir: ../..
    cmd: sh pipelines/run studies/prompts
    deps:
      - outputs/fingerprints/studies/prompts
      - outputs/checks/passed
      - outputs/prepared/examples.parquet
      - concepts.yaml
    params:
      - outputs/settings.yaml: [vlm, image, augment, lora, targets, sft, judge, extractor,
          classifier, studies.images, studies.generate_images, studies.variant_seeds,
          studies.prompts]
    outs:
      - outputs/studies/prompts.json: {cache: false}

  figure2:
    desc: Correct each model's concepts in random order, as in the paper's Figure 2.
    wdir: ../..
    cmd: sh pipelines/run studies/figure2
    deps:
      - outputs/fingerprints/studies/figure2
      - outputs/checks/passed
      - outputs/prepared/examples.parquet
      - concepts.yaml
    params:
      - outputs/settings.yaml: [vlm, image, augment, lora, targets, sft, grpo, judge, extractor,
          classifier, baselines, studies.images, studies.generate_images, studies.seeds,
          studies.models, studies.warm_up_epochs]
    outs:
      - outputs/studies/figure2.json: {cache: false}

  figure3:
    desc: Measure how far each training mode moves each layer, as in the paper's Figure 3.
    wdir: ../..
    cmd: sh pipelines/run studies/figure3
    deps:
      - outputs/fingerprints/studies/figure3
      - outputs/checks/passed
      - outputs/prepared/examples.parquet
      - concepts.yaml
    params:
      - outputs/settings.yaml: [vlm, image, augment, lora, targets, sft, grpo, judge,
          studies.variant_seeds, studies.modes, studies.warm_up_epochs]
    outs:
      - outputs/studies/figure3.json: {cache: false}

  figure4:
    desc: Correct the concepts of each training mode in random order, as in the paper's Figure 4.
    wdir: ../..
    cmd: sh pipelines/run studies/figure4
    deps:
      - outputs/fingerprints/studies/figure4
      - outputs/checks/passed
      - outputs/prepared/examples.parquet
      - concepts.yaml
    params:
      - outputs/settings.yaml: [vlm, image, augment, lora, targets, sft, grpo, judge, extractor,
          classifier, studies.images, studies.generate_images, studies.variant_seeds, studies.modes,
          studies.warm_up_epochs]
    outs:
      - outputs/studies/figure4.json: {cache: false}

  figure5:
    desc: Train on more and more corrupted annotations, as in the paper's Figure 5.
    wdir: ../..
    cmd: sh pipelines/run studies/figure5
    deps:
      - outputs/fingerprints/studies/figure5
      - outputs/checks/passed
      - outputs/prepared/examples.parquet
      - concepts.yaml
    params:
      - outputs/settings.yaml: [vlm, image, augment, lora, targets, sft, grpo, judge, extractor,
          classifier, baselines, studies.images, studies.generate_images, studies.variant_seeds,
          studies.corrupted_models, studies.corruption, studies.warm_up_epochs]
    outs:
      - outputs/studies/figure5.json: {cache: false}

  policies:
    desc: Correct LangCBM's concepts under each policy, with experts who sometimes err.
    wdir: ../..
    cmd: sh pipelines/run studies/policies
    deps:
      - outputs/fingerprints/studies/policies
      - outputs/checks/passed
      - outputs/prepared/examples.parquet
      - concepts.yaml
    params:
      - outputs/settings.yaml: [vlm, image, augment, lora, targets, sft, judge, extractor,
          classifier, studies.images, studies.generate_images, studies.seeds, studies.policies,
          studies.expert_accuracies]
    outs:
      - outputs/studies/policies.json: {cache: false}

  rereading:
    desc: Measure whether corrected groups help the VLM to read the others.
    wdir: ../..
    cmd: sh pipelines/run studies/rereading
    deps:
      - outputs/fingerprints/studies/rereading
      - outputs/checks/passed
      - outputs/prepared/examples.parquet
      - concepts.yaml
    params:
      - outputs/settings.yaml: [vlm, image, augment, lora, targets, sft, judge, extractor,
          classifier, studies.images, studies.variant_seeds, studies.reread_images]
    outs:
      - outputs/studies/rereading.json: {cache: false}

  leakage:
    desc: Score each model's leakage, beside one that is built to leak and one that cannot.
    wdir: ../..
    cmd: sh pipelines/run studies/leakage
    deps:
      - outputs/fingerprints/studies/leakage
      - outputs/checks/passed
      - outputs/prepared/examples.parquet
      - concepts.yaml
    params:
      - outputs/settings.yaml: [vlm, image, augment, lora, targets, sft, grpo, judge, extractor,
          classifier, baselines, studies.images, studies.generate_images, studies.seeds,
          studies.models, studies.warm_up_epochs]
    outs:
      - outputs/studies/leakage.json: {cache: false}

  report:
    desc: Draw every study's tables and plots on one page.
    wdir: ../..
    cmd: sh pipelines/run studies/report
    always_changed: true # it takes seconds, and DVC cannot see the MLflow store
    deps:
      - outputs/studies/table1.json
      - outputs/studies/table2.json
      - outputs/studies/prompts.json
      - outputs/studies/figure2.json
      - outputs/studies/figure3.json
      - outputs/studies/figure4.json
      - outputs/studies/figure5.json
      - outputs/studies/policies.json
      - outputs/studies/rereading.json
      - outputs/studies/leakage.json
    outs:
      - outputs/studies/report.html: {cache: false}
