# Targets that run one step for every table in the settings. dvc.yaml runs them in order.
rule download:
    localrule: True
    input:
        flow.write_plan,


for step in OUTPUT_PATTERNS:

    rule:
        name:
            f"all_{step}"
        localrule: True
        input:
            flow.build_stage_input_function(step),
