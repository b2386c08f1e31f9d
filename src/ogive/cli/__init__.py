"""The `ogive` command: argument parsing and printing only."""
