"""The paper's study at a CPU's scale, and the choice of `--recipe=fast`: python -m experiments.paper scaled"""
