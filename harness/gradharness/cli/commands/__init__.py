"""The subcommands. Each has `configure(parser)` and `main(args)`; its docstring is its help."""
