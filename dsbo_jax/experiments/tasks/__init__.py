"""The command's tasks: each is a problem with its data, default settings and report."""
