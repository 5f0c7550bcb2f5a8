"""The codec of the JSON summary of a problem's beliefs."""

import json
from collections.abc import Mapping

import numpy as np

from imagine_jax.io import images
from imagine_jax.io.codecs import Codec, create_bytes_writer
from imagine_jax.io.paths import has_file_prefix
from imagine_jax.messages.calibration import DEVIATION_SUFFIX

_SUMMARY_PREFIX = f'{{\n  "software": "{images.SOFTWARE}"'.encode()
_MAX_SUMMARY_SIZE = 16


def _encode_summary(marginals: Mapping[str, np.ndarray]) -> bytes:
    """Return JSON of the scalars and short vectors, with one line for each."""
    rows = {"software": f'"{images.SOFTWARE}"'} | {
        name: json.dumps(np.vectorize(lambda x: float(f"{x:.7g}"))(array).tolist())
        for name, array in marginals.items()
        if marginals[name.removesuffix(DEVIATION_SUFFIX)].ndim < 2
        and array.size <= _MAX_SUMMARY_SIZE
    }
    return ("{\n" + ",\n".join(f'  "{name}": {x}' for name, x in rows.items()) + "\n}\n").encode()


SUMMARY = Codec(
    open_writer=create_bytes_writer(_encode_summary),
    is_generated_file=lambda path: has_file_prefix(path, _SUMMARY_PREFIX),
    output_suffix=".json",
    writer_input="auxiliary",
)
