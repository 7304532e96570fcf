"""A search from start to end: the cost model, the plan of trials, confirmation and the Optuna study."""
