"""CSV, TSV, JSONL and Parquet files and workbooks, as people save them."""

from samestep import released
from samestep.data.tables.table import Table as Table

__getattr__ = released.moved_names(__name__)
