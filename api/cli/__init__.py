"""The `treadle` command. `main` declares the options, and imports a subcommand's module only to run it."""
