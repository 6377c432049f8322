"""The steps that the analysis commands share: check the outputs, read the inputs, write the report."""

import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import mijax
from mijax.cli.options import AgainstOptions, DataOptions, OutputOptions, SampleOptions
from mijax.core.errors import InputError, format_names

if TYPE_CHECKING:
    import pandas as pd

logger = logging.getLogger(__name__)

MAX_REPORTED_EDGES = 50_000
_DEPTH_CHOICES = ("auto", "none", "library_size", "genes_detected")
_READER_FLAG = re.compile(r"--(name-column|header-row|separator|decimal|layer|rename-duplicates)\b")


class Analysis:
    """The inputs of one command. ``arguments`` holds the keywords for its Python function."""

    def __init__(
        self,
        data: DataOptions,
        samples: SampleOptions,
        output: OutputOptions,
        against: AgainstOptions | None = None,
        *,
        groups: tuple[str, str | None] = ("", None),
        other_outputs: tuple[Path | None, ...] = (),
    ) -> None:
        """``groups`` is the name and the value of the option that assigns the samples to groups."""
        self.start_time, self.data, self.samples, self.output = time.perf_counter(), data, samples, output
        logging.getLogger("mijax").setLevel(logging.WARNING if output.quiet else logging.INFO)
        inputs = (data.file, data.regulators, samples.covariates, samples.sample_table, groups[1])
        _check_distinct_paths(
            (*inputs, against and against.against), (output.output, output.report, *other_outputs)
        )
        if output.report is not None:
            mijax.plot.check_report(output.report)
        elif output.color_by is not None:
            raise InputError("--color-by applies to the report. Pass --report.")
        if samples.covariate_columns is not None and samples.covariates is None:
            raise InputError("--covariate-columns needs a table. Pass its file as --covariates.")

        self.matrix = _read_matrix(data.file, "genes", data.genes_in, data.value_columns, vars(data.reader))
        self.arguments: dict[str, Any] = {
            "covariates": self._select_annotations(
                "covariates", samples.covariates, samples.covariate_columns
            ),
            "depth": samples.depth
            if samples.depth in _DEPTH_CHOICES
            else self._select_one("depth", samples.depth),
        }
        if against is not None:
            self.arguments["against"] = self._read_against(against)
        self.groups = self._select_one(*groups)
        if not isinstance(self.groups, str | None) and self.groups.dtype.kind == "f":
            self.groups = self.groups.convert_dtypes()  # The file's label 3 was parsed as 3.0.
        self.color_by = output.color_by
        if self.color_by not in getattr(self.arguments["covariates"], "columns", ()):
            self.color_by = self._select_one("color-by", output.color_by)
        self._report_arguments = {**self.arguments, "by": self.groups, "color_by": self.color_by}
        self.arguments["progress"] = False if output.quiet else None
        if data.regulators is not None:
            self.arguments["regulators"] = data.regulators

    @property
    def streaming_arguments(self) -> dict[str, Any]:
        """The keywords that stream edges to the output, and keep the first for any report."""
        return {"output": self.output.output, "preview": MAX_REPORTED_EDGES if self.output.report else 0}

    def _select_annotations(self, option: str, text: str | None, file_columns: str | None = None) -> Any:
        """Resolve an option to names of the data's annotations, or to a DataFrame read from a file."""
        if text is None:
            return None
        annotations = self.matrix.annotations
        names = [text] if text in annotations else split_names(text)
        absent = [name for name in names if name not in annotations]
        if not absent:
            return names
        if Path(text).expanduser().is_file():
            return self._read_sample_table(text, split_names(file_columns))
        if self.samples.sample_table is None:
            raise InputError(
                f"--{option} {text} is neither a file nor among the data's annotations "
                f"({format_names(annotations.columns, 30) or 'none'}). To name columns of a sample sheet, "
                "pass it as --sample-table."
            )
        table = self._read_sample_table(self.samples.sample_table, absent)
        present = [name for name in names if name in annotations]
        return table.join(annotations[present]) if present else table

    def _select_one(self, option: str, text: str | None) -> Any:
        """Resolve an option to the name of one annotation, or to a Series."""
        selected = self._select_annotations(option, text)
        if selected is None:
            return None
        if len(names := list(selected)) != 1:
            raise InputError(
                f"--{option} takes one column, not {format_names(names)}. Name one, and pass any file that "
                "holds it as --sample-table."
            )
        return names[0] if isinstance(selected, list) else selected[names[0]]

    def _read_sample_table(self, path: Path | str, columns: list[str]) -> "pd.DataFrame":
        with _prefix_flags_in_errors("sample"):
            reader = vars(self.samples.reader)
            return mijax.read_sample_table(path, samples=self.matrix.samples, columns=columns, **reader)

    def _read_against(self, options: AgainstOptions) -> Any:
        if options.against is None and (options.against_columns or options.against_in):
            raise InputError("--against-in and --against-columns need a file. Pass it as --against.")
        if options.against is None or not (path := Path(options.against)).expanduser().exists():
            return self._select_annotations("against", options.against)
        reader = {**vars(options.reader), "categorical": True}
        try:
            with _prefix_flags_in_errors("against"):
                return _read_matrix(path, "variables", options.against_in, options.against_columns, reader)
        except InputError as error:
            message = str(error).replace("--genes-in", "--against-in").replace("--value-", "--against-")
            if options.against_in is None and "--against-in" not in message:
                message += " If its variables are in columns, pass --against-in columns."
            elif options.against_columns is None and "--against-columns" not in message:
                message += " To use only some columns, pass --against-columns."
            raise InputError(message) from error

    def finish(self, result: Any) -> None:
        """Write any report, and log the totals."""
        if self.output.report is not None:
            name = self.data.file.name
            mijax.plot.write_report(
                self.output.report, result, self.matrix, name=name, **self._report_arguments
            )
            logger.info("Wrote the report %s.", self.output.report)
        edge_count, pair_count = (f"{result.summary[key]:,}" for key in ("edges", "pairs_tested"))
        seconds = time.perf_counter() - self.start_time
        logger.info("Done: %s edges of %s pairs in %.1f s.", edge_count, pair_count, seconds)


def split_names(text: str | None) -> list[str]:
    """Split a comma-separated option."""
    return [name.strip() for name in text.split(",")] if text else []


def _check_distinct_paths(inputs: tuple[Any, ...], outputs: tuple[Path | None, ...]) -> None:
    """Raise if an output would replace an input or another output."""
    existing = [path for item in inputs if item and (path := Path(item).expanduser()).exists()]
    paths = [path.expanduser() for path in outputs if path is not None]
    for index, path in enumerate(paths):
        if path.exists() and any(map(path.samefile, existing)):
            raise InputError(f"{path} is an input file. Choose another name for the output.")
        if path.resolve() in map(Path.resolve, paths[:index]):
            raise InputError(f"{path} is given for two outputs. Choose a different name for each.")


def _read_matrix(
    path: Path, noun: str, genes_in: Any, columns: str | None, reader: dict[str, Any]
) -> "mijax.Matrix":
    matrix = mijax.read_matrix(path, genes_in=genes_in, value_columns=split_names(columns) or None, **reader)
    logger.info(
        "Read %s %s × %s samples from %s.",
        f"{len(matrix.variables):,}",
        noun,
        f"{len(matrix.samples):,}",
        path,
    )
    return matrix


@contextmanager
def _prefix_flags_in_errors(prefix: str) -> Iterator[None]:
    """Make the advice in a reader's error name the options of a secondary file."""
    try:
        yield
    except InputError as error:
        raise InputError(_READER_FLAG.sub(rf"--{prefix}-\1", str(error))) from error
