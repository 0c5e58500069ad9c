"""Running a config: a thin layer over mmengine."""
