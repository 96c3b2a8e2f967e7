# Snakemake decides what must run; DVC versions and shares what it made.
# `persist` keeps DVC from deleting finished results before a stage runs.
vars:
  - snakemake: snakemake --quiet host --cores all

stages:
  download:
    desc: Fetch data and weights, and list the jobs. It always runs, since the images can be anywhere.
    cmd: ${snakemake} download --quiet host progress rules
    always_changed: true
    params: [params.yaml: ]
    outs: [results/plan.json: {cache: false}]
  prepare:
    cmd: ${snakemake} all_prepare
    deps: [results/plan.json]
  split:
    cmd: ${snakemake} all_split
    deps: [results/plan.json]
    outs: [results/splits: {persist: true}]
  labels:
    desc: DVC stops at a stage that fails, so after a failure this first trains whatever it can.
    cmd: ${snakemake} all_labels || ${snakemake} all_evaluate
    deps: [results/plan.json, results/splits]
    outs: [results/labels: {persist: true}]
  train:
    desc: Each model is scored as it finishes, so that `redomain table` can show it.
    cmd: ${snakemake} all_train all_evaluate
    deps: [results/plan.json, results/labels]
    outs: [results/models: {persist: true}, results/trials: {persist: true}]
  evaluate:
    cmd: ${snakemake} all_evaluate
    deps: [results/plan.json, results/models]
    outs: [results/scores: {persist: true}]
  table:
    foreach: ${tables}
    do:
      cmd: ${snakemake} results/${item}.csv
      deps: [results/plan.json, results/scores]
      outs:
        - results/${item}.csv: {persist: true}
        - results/${item}.md: {persist: true}
        - results/${item}.tex: {persist: true}
  figure:
    foreach: ${figures}
    do:
      cmd: ${snakemake} results/${item}.png
      deps: [results/plan.json, results/scores]
      outs:
        - results/${item}.png: {persist: true}
        - results/${item}.pdf: {persist: true}
  report:
    cmd: ${snakemake} all
    deps: [results/plan.json, results/scores]
    outs:
      - results/runs.csv: {persist: true}
      - results/trials.csv: {persist: true}
      - results/report.html: {persist: true}
    metrics: [results/metrics.json: {persist: true}]

plots:
  - results/runs.csv: {template: scatter, x: val_accuracy, y: target_accuracy}
