# prepare -> features, split -> labels -> (trial) -> train -> evaluate. Each job is one redomain command.
instant_suffix = f"-({'|'.join(INSTANT_LABELLERS)})-[0-9a-f]+"

# Rule name, step, regex for the output name, and whether the job is too short to submit to a cluster.
for rule_name, step, name_regex, is_local in [
    ("prepare", "prepare", "[^/]+", True),
    ("features", "features", "[^/]+", False),
    ("split", "split", "[^/]+", True),
    ("instant_labels", "labels", f"[^/]+{instant_suffix}", True),
    ("labels", "labels", f"(?![^/]+{instant_suffix}\\.)[^/]+", False),
    ("trial", "trial", "[^/]+", False),
    ("train", "train", "[^/]+", False),
    ("evaluate", "evaluate", "[^/]+", False),
]:

    rule:
        name:
            rule_name
        localrule: is_local
        input:
            flow.build_input_function(step),
        output:
            OUTPUT_PATTERNS[step],
        wildcard_constraints:
            name=name_regex,
        log:
            f"results/logs/{step}/{{name}}.log",
        threads: flow.build_submission_getter(step, "threads")
        # Schedule training last: it depends on labels, and a finished model should be evaluated first.
        # Schedule `features` first: it needs every core, so smaller jobs would keep it waiting.
        priority: {"trial": 0, "train": 0, "features": 2}.get(step, 1)
        group:
            None if is_local else flow.build_submission_getter(step, "group")
        resources:
            mem_mb=flow.build_submission_getter(step, "mem_mb"),
            runtime=flow.build_submission_getter(step, "runtime"),
            gpu=flow.build_submission_getter(step, "gpu"),
            group_slots=flow.build_submission_getter(step, "group_slots"),
            local_cpus=flow.get_local_cpu_count,
        params:
            launcher=flow.build_submission_getter(step, "launcher"),
            command=flow.build_submission_getter(step, "command"),
        shell:
            "LOKY_MAX_CPU_COUNT={threads} {params.launcher} {params.command} 2>&1 >/dev/null | tee {log:q} >&2"
