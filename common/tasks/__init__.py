"""Tasks, and a model's tries at them. task.py reads them, agents.py makes a try, and running.py makes many at once."""
