"""What comes before the first round: imports, compilation, and the processor that it compiles for."""

import os
import subprocess
import sys
import tempfile
from functools import partial

import click
import numpy as np

from .harness import data_option, median_time, out_option, report, timed

PASS = """
import numpy, qmc_dask
history = qmc_dask.fit(qmc_dask.synthetic.ratings().data, solver="variational", rank=30, max_iter=6, threads=1).history
print(numpy.median(numpy.diff([line["seconds"] for line in history])))
"""
TARGETS = {
    "this processor": {},
    "AVX2": {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"},
    "generic": {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""},
}


def python(*arguments, **environment):
    environment = os.environ | environment | {"PYTHONDONTWRITEBYTECODE": ""}  # An installed package has its bytecode.
    return subprocess.check_output([sys.executable, *map(str, arguments)], env=environment, stderr=subprocess.DEVNULL)


@click.command(help=__doc__)
@data_option
@out_option
def main(data, out):
    with tempfile.TemporaryDirectory() as folder:
        fit = "-m", "qmc_dask", "fit", data / "ml-100k/u.data", f"{folder}/m.zarr", "--force", "--solver"
        times = {
            f"first fit, compiling, {name}": timed(python, *fit, name, NUMBA_CACHE_DIR=f"{folder}/{name}")[0]
            for name in ("variational", "auto")
        }
        rivals = {
            "second fit, variational": partial(python, *fit, "variational", NUMBA_CACHE_DIR=f"{folder}/variational"),
            "import numba, dask, zarr, pyarrow": partial(python, "-c", "import numba, dask, zarr, pyarrow"),
        }
        turns = [[timed(call)[0] for call in rivals.values()] for _ in range(15)]
        times |= zip(rivals, np.median(turns, axis=0), strict=True)
    times["--help"] = median_time(lambda: python("-m", "qmc_dask", "--help"))
    times |= {f"a pass over 1M ratings, {name}": float(python("-c", PASS, **flags)) for name, flags in TARGETS.items()}
    report(out, "startup", [{"task": task, "seconds": seconds} for task, seconds in times.items()])


if __name__ == "__main__":
    main()
