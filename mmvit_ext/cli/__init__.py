"""The `mmvit` command: it parses arguments and prints."""
