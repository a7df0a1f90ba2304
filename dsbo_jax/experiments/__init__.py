"""The `dsbo` command: its data files, tasks and figures, and the experiments of the paper."""
