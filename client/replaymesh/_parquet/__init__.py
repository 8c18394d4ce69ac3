"""A table's steps as Parquet. Importing this package needs pyarrow."""

from replaymesh._parquet.exporting import export
from replaymesh._parquet.importing import import_steps
from replaymesh._parquet.matching import Choices

__all__ = ["Choices", "export", "import_steps"]
