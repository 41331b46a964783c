"""The `epp` command and its subcommands."""
