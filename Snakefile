# snakemake --cores 8 results/table1.csv
# Settings come from params.yaml, then from --config.
from redomain.locations import WORKFLOW
from redomain.scheduling import with_params

config = with_params("params.yaml", config)


include: WORKFLOW / "Snakefile"


workflow.default_target = "all"  # Snakemake forgets the default of an included file
