"""What current torch and a compiler-free mmcv need from us."""
