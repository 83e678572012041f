# Applied by itself to a run that starts from logs. It collects nothing unless steps are asked for.
steps: 0
prefill: 0
