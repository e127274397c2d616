"""One command a file, each with `add_arguments(parser)` and `main(args)`.

Slow imports wait inside `main`, so that help and mistakes in the arguments answer at once.
"""
