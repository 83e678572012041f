# Applied by itself to a run that starts from another. Updates on a few steps alone would undo what it knows.
prefill: 400
behavior: {exploration: 0}
