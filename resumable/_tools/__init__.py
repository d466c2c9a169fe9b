"""Tools that work on checkpoints and scripts from outside a run: the command line, `export` and `average`."""
