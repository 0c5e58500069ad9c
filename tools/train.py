#!/usr/bin/env python
"""The same as `mmvit train`."""

import sys

from mmvit_ext.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
