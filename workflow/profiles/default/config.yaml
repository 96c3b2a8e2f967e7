# Snakemake finds this profile through the symlink `profiles`, next to the Snakefile.

# Output names contain the job key, and outputs are written atomically. So Snakemake needs no
# metadata from past runs, and a killed run needs no cleanup. Each job acquires its own lock.
rerun-triggers: mtime
drop-metadata: true
ignore-incomplete: true
nolock: true

keep-going: true
scheduler: greedy
