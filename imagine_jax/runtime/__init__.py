"""Processes, devices, signals, threads, progress bars and XLA's compiler."""
