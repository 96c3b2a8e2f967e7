# SNAKEMAKE_PROFILE=workflow/profiles/slurm dvc repro
# Set the partition and account. Delete slurm_account if your cluster has no accounts.
default-resources:
  slurm_partition: gpu
  slurm_account: my_account

executor: slurm
jobs: 100
local-cores: 4
# Short runs, as in the preset probe, share a submission: up to this many, or the runs of this many
# labellings. Without keep-incomplete, one failure would delete its neighbours' outputs. No output
# is ever incomplete, since each is written atomically.
group-components:
  short: 12
keep-incomplete: true
# A job that is cancelled, pre-empted or timed out resumes from its checkpoint.
retries: 5
slurm-requeue: true
latency-wait: 60
# Unlike sacct, this also works on a cluster without job accounting.
slurm-status-command: squeue
# squeue drops a job after MinJobAge, and the plugin polls up to 180 s apart. It switches to sacct
# if MinJobAge is under three times this value, so do not lower it unless MinJobAge is 180 s or more.
slurm-init-seconds-before-status-checks: 60
