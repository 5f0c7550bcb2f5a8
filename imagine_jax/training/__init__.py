"""The training loop, the stages that it runs, and the state that it keeps in a workdir."""
