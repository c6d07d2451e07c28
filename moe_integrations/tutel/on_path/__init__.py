"""The folder that `install()` puts on the path, so that it reaches a program's child processes."""
