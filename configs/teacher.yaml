# Applied by itself to a run with a teacher.
prefill: 1_000
