"""The accuracy and the speed of the default solver. docs/self-tuning.md has the results."""
