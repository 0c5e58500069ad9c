"""Metadata is in pyproject.toml. This adds the one step that it cannot express."""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithRecipes(build_py):
    """Ship configs/ and tools/ under mmvit_ext/.mim, where the hosts keep theirs."""

    def run(self):
        super().run()
        if self.editable_mode:  # the checkout's own folders are used
            return
        target = Path(self.build_lib, "mmvit_ext", ".mim")
        shutil.rmtree(target, ignore_errors=True)
        for folder in ("configs", "tools"):
            shutil.copytree(folder, target / folder, ignore=shutil.ignore_patterns("__pycache__"))


setup(cmdclass={"build_py": BuildWithRecipes})
