# Settings for `snakemake` and `dvc repro`. A null keeps the preset's value.
# docs/settings.md lists them all.

preset: null    # demo, laptop, accurate or paper. Null: demo without data, laptop with it.
data: null      # a benchmark, folder or manifest. Null: each table's own benchmarks.
tables: [table1]
figures: []

methods: null   # such as [erm, htcl, fvd, coral+htcl]
labeller: null  # for methods that name none
targets: null   # the domains to leave out, one at a time
seeds: null

train:
  backbone: null
  image_size: null
  steps: null
