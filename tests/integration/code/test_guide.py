"""The example that guides/code.md opens with, on conda-forge's pandas and matplotlib."""
