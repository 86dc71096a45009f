"""CSV, TSV, JSONL and Parquet files and workbooks, as people save them."""

from samestep.data.tables.table import Table as Table
