"""The `qmc-dask` command. Commands import what they need when they run, so that `--help` is instant."""

import atexit
import gc
import io
import os
import sys
import warnings
from typing import Any

import click

from qmc_dask import __version__
from qmc_dask.errors import QMCError

from . import data, demo, fitting, using


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def main(self, *arguments: Any, **options: Any) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe's encoding may lack a character of the help or of an id.
            sys.stdout.reconfigure(errors="backslashreplace")
        return super().main(*arguments, **options)

    def invoke(self, ctx: click.Context) -> Any:
        """A mistake gives one message, and no traceback."""
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {message}", err=True)
                return super().invoke(ctx)
        except BrokenPipeError:  # As when the output goes to `head`.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(141)
        except (QMCError, OSError, MemoryError, ImportError) as error:
            from qmc_dask.store.credentials import redact

            raise click.ClickException(redact(str(error)) or type(error).__name__) from error
        except KeyboardInterrupt:
            ctx.exit(130)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="qmc-dask")
def main() -> None:
    """Complete large matrices of ratings, survey answers, votes and quantized readings."""
    # Collecting the many objects of large imports, as they load and again at exit, would take a sixth of a short run.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)


for command in (
    demo.demo, data.ingest, data.info, data.split, data.generate, fitting.fit, fitting.update, using.evaluate,
    using.predict, using.outliers, using.recommend, using.similar, using.complete, using.impute, using.loadings,
    using.report, fitting.submit, fitting.status, fitting.cancel,
):  # fmt: skip
    main.add_command(command)
