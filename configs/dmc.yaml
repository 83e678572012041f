# Applied by itself to every dmc: task. The suite's published scores hold each action for two steps.
action_repeat: 2
