#!/usr/bin/env python
"""The same as `mmvit test`."""

import sys

from mmvit_ext.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["test", *sys.argv[1:]]))
