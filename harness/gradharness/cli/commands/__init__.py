"""The subcommands. Each has `configure(parser)` and `main(args)`, and imports little until run."""
