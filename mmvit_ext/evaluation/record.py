"""`result.json`: what was scored, how, and the unrounded metrics."""

import json
import math
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any

from .. import __version__

FORMAT_VERSION = 1
FILE_NAME = "result.json"


def write_record(folder: Path, metrics: Mapping[str, Any], **facts: Any) -> Path:
    """Write the record atomically. A metric that is not defined, such as NaN, becomes null."""
    scalars = {name: float(v) for name, v in metrics.items() if isinstance(v, Real)}
    record = {
        "format_version": FORMAT_VERSION,
        "metrics": {name: v if math.isfinite(v) else None for name, v in scalars.items()},
        **facts,
        "versions": {"mmvit_ext": __version__},
    }
    partial = folder / f"{FILE_NAME}.part"
    partial.write_text(json.dumps(record, indent=2) + "\n")
    return partial.replace(folder / FILE_NAME)
