# These rules run locally, even with a cluster executor.
rule table:
    localrule: True
    input:
        lambda wildcards: reports.list_table_inputs(wildcards.table),
    output:
        multiext("results/{table}", ".csv", ".md", ".tex"),
    wildcard_constraints:
        table="(?!(runs|trials)\\.)[^/]+",
    resources:
        mem_mb=1000,
        runtime=10,
    params:
        command=lambda wildcards: reports.build_command("table", wildcards.table),
    shell:
        "{params.command}"


rule figure:
    localrule: True
    input:
        lambda wildcards: reports.list_figure_inputs(wildcards.figure),
    output:
        multiext("results/{figure}", ".png", ".pdf"),
    wildcard_constraints:
        figure="[^/]+",
    threads: 2
    resources:
        mem_mb=4000,
        runtime=30,
        local_cpus=flow.get_local_cpu_count,
    params:
        command=lambda wildcards: reports.build_command("figure", wildcards.figure),
    shell:
        "{params.command}"


rule runs:
    localrule: True
    input:
        lambda _: reports.list_summary_inputs("runs"),
    output:
        "results/runs.csv",
        "results/metrics.json",
        "results/trials.csv",
    resources:
        mem_mb=1000,
        runtime=10,
    params:
        command=lambda _: reports.build_command("table", "runs"),
    shell:
        "{params.command}"


rule report:
    localrule: True
    input:
        lambda _: reports.list_summary_inputs("report"),
    output:
        "results/report.html",
    resources:
        mem_mb=1000,
        runtime=10,
    params:
        command=lambda _: reports.build_command("report"),
    shell:
        "{params.command}"
