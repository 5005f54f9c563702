"""A local Delta table and a local Iceberg table, read and edited through their own libraries and through polars."""

import os

import polars as pl
import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake
from pyiceberg.catalog.sql import SqlCatalog

os.environ["POLARS_ICEBERG_PLANNER"] = "pyiceberg"


class DeltaLake:
    def __init__(self, folder):
        self.path = folder / "lake/tickets"
        self.settings = {"format": "delta", "uri": str(self.path)}

    def open(self):
        return DeltaTable(self.path)

    def exists(self):
        return any(self.path.glob("_delta_log/*.json"))

    def table(self):
        return pa.table(self.open().scan().read_all())

    def frame(self):
        return pl.scan_delta(str(self.path))

    def ids_where(self, condition):
        return pa.table(self.open().scan(["id"], condition).read_all())["id"].to_pylist()

    def commits(self):
        return self.open().version() + 1

    def files(self):
        return {uri.rpartition("/")[2] for uri in self.open().file_uris()}

    def append(self, rows):
        write_deltalake(self.path, rows, mode="append")

    create = append

    def delete(self, condition):
        self.open().delete(condition)

    def compact(self):
        self.open().optimize.compact()


class IcebergLake:
    def __init__(self, folder):
        self.path = folder / "lake"
        self.properties = {"uri": f"sqlite:///{folder}/catalog.db", "warehouse": str(self.path)}
        self.settings = {"format": "iceberg", "catalog": self.properties, "table": "support.tickets"}

    def catalog(self):
        return SqlCatalog("default", **self.properties)

    def open(self):
        return self.catalog().load_table("support.tickets")

    def exists(self):
        return self.catalog().table_exists("support.tickets")

    def table(self):
        return self.open().scan().to_arrow()

    def frame(self):
        return pl.scan_iceberg(self.open())

    def ids_where(self, condition):
        return self.open().scan(condition).to_arrow()["id"].to_pylist()

    def commits(self):
        return len(self.open().metadata.metadata_log) + 1

    def files(self):
        return {task.file.file_path.rpartition("/")[2] for task in self.open().scan().plan_files()}

    def create(self, rows):
        self.catalog().create_namespace_if_not_exists("support")
        self.catalog().create_table("support.tickets", rows.schema).append(rows)

    def append(self, rows):
        self.open().append(rows)

    def delete(self, condition):
        self.open().delete(condition)

    def compact(self):
        self.open().overwrite(self.table())


LAKES = {"delta": DeltaLake, "iceberg": IcebergLake}
slow_on_iceberg = pytest.mark.parametrize(
    "lake", ["delta", pytest.param("iceberg", marks=pytest.mark.slow)], indirect=True
)


def by_id(rows):
    return sorted(rows, key=lambda row: (row["id"] is None, row["id"], row.get("out_sample_index")))


def data_files(lake):
    """The names of the Parquet files in the table's folder, whether or not the table lists them."""
    return {path.name for path in lake.path.rglob("*.parquet") if "_delta_log" not in path.parts}
