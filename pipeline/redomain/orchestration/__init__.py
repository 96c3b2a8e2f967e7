"""Integration with Snakemake and DVC."""
