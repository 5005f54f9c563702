"""Iceberg tables give the rows that pyiceberg's own scan reads from them, or are refused."""

import json
import shutil
import struct
import subprocess
import sys
import uuid
import zlib
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg import types
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.manifest import (
    DataFile,
    DataFileContent,
    FileFormat,
    ManifestContent,
    ManifestEntry,
    ManifestEntryStatus,
    ManifestWriterV2,
    write_manifest_list,
)
from pyiceberg.table import StaticTable
from pyiceberg.table.snapshots import Operation, Snapshot, Summary
from pyiceberg.table.update import AddSnapshotUpdate, SetSnapshotRefUpdate
from pyiceberg.typedef import Record
from pyroaring import BitMap

from rowmill.runner import run_job, verify_output
from rowmill.runner.inputs.iceberg import open_catalog
from rowmill.schemas import load_job
from rowmill.schemas.errors import JobError, RunError
from tests.support.files import read
from tests.support.hashing import id_rows
from tests.support.marks import slow_except
from tests.support.servers import SECRET, free_port, moto

pytestmark = pytest.mark.filterwarnings("ignore:Delete operation did not match")
CATALOG = {"uri": "sqlite:///lake/catalog.db"}
NAMED = {"uri": "iceberg://support.tickets", "catalog": CATALOG, "id_column": "id"}


@pytest.fixture
def create(tmp_path):
    """Creates `support.tickets` for some rows, which it appends unless told not to."""
    (tmp_path / "lake").mkdir()
    catalog = SqlCatalog("default", uri=f"sqlite:///{tmp_path}/lake/catalog.db", warehouse=f"file://{tmp_path}/lake")
    catalog.create_namespace("support")

    def create(rows, append=True, **properties):
        rows = pa.Table.from_pylist(rows) if isinstance(rows, list) else rows
        table = catalog.create_table("support.tickets", rows.schema, properties=properties)
        if append:
            table.append(rows)
        return table

    yield create
    catalog.close()


def folder_of(table):
    return Path(table.location().removeprefix("file://"))


def append(table, rows):
    table.append(pa.Table.from_pylist(rows, table.schema().as_arrow()))


def by_id(rows):
    return sorted(rows, key=lambda row: row["id"])


def agreed_rows(table, uri=None):
    """The table's rows, in rowmill's order, once they are shown to be pyiceberg's."""
    ours, theirs = read(uri or folder_of(table))[1], table.scan().to_arrow()
    assert ours.schema.names == theirs.schema.names and by_id(ours.to_pylist()) == by_id(theirs.to_pylist())
    return ours.to_pylist()


def data_paths(table):
    """Oldest first."""
    return [task.file.file_path for task in table.scan().plan_files()][::-1]


class DeletesWriter(ManifestWriterV2):
    def content(self):
        return ManifestContent.DELETES


def commit_file(table, path, content, partition=(), rows=1, file_format=FileFormat.PARQUET, **fields):
    """Commit one file as Spark or Flink would. pyiceberg itself writes no deletes."""
    parent, number = table.current_snapshot(), table.metadata.next_sequence_number()
    snapshot_id, stem = 1000 + number, f"{table.location()}/metadata/{uuid.uuid4()}"
    file = DataFile.from_args(
        content=content, file_path=f"file://{path}", file_format=file_format, partition=Record(*partition),
        record_count=rows, file_size_in_bytes=path.stat().st_size, **fields,
    )  # fmt: skip
    kind = ManifestWriterV2 if content == DataFileContent.DATA else DeletesWriter
    with kind(table.spec(), table.schema(), table.io.new_output(f"{stem}-m.avro"), snapshot_id, "null") as writer:
        writer.add(ManifestEntry.from_args(status=ManifestEntryStatus.ADDED, snapshot_id=snapshot_id, data_file=file))
    listing = table.io.new_output(f"{stem}.avro")
    with write_manifest_list(2, listing, snapshot_id, parent and parent.snapshot_id, number, "null") as manifests:
        manifests.add_manifests([writer.to_manifest_file(), *(parent.manifests(table.io) if parent else ())])
    snapshot = Snapshot(
        snapshot_id=snapshot_id, parent_snapshot_id=parent and parent.snapshot_id, sequence_number=number,
        manifest_list=listing.location, summary=Summary(Operation.OVERWRITE), schema_id=table.schema().schema_id,
    )  # fmt: skip
    main = SetSnapshotRefUpdate(ref_name="main", type="branch", snapshot_id=snapshot_id)
    table.catalog.commit_table(table, (), (AddSnapshotUpdate(snapshot=snapshot), main))
    table.refresh()


def delete_positions(table, positions):
    rows = [{"file_path": path, "pos": at} for path, ats in sorted(positions.items()) for at in ats]
    pq.write_table(pa.Table.from_pylist(rows), path := folder_of(table) / f"data/{uuid.uuid4()}-deletes.parquet")
    commit_file(table, path, DataFileContent.POSITION_DELETES, rows=len(rows))


def delete_by_vectors(table, positions):
    """A Puffin file, as the specification of `deletion-vector-v1` has it."""
    data, blobs = b"PFA1", []
    for path, ats in positions.items():
        vector = b"\xd1\xd3\x39\x64" + struct.pack("<QI", 1, 0) + BitMap(ats).serialize()
        blob = struct.pack(f">I{len(vector)}sI", len(vector), vector, zlib.crc32(vector))
        about = {"type": "deletion-vector-v1", "fields": [], "snapshot-id": -1, "sequence-number": -1}
        blobs.append(about | {"offset": len(data), "length": len(blob), "properties": {"referenced-data-file": path}})
        data += blob
    footer = json.dumps({"blobs": blobs}).encode()
    path = folder_of(table) / f"data/{uuid.uuid4()}.puffin"
    path.write_bytes(data + b"PFA1" + footer + struct.pack("<II", len(footer), 0) + b"PFA1")
    commit_file(table, path, DataFileContent.POSITION_DELETES, file_format=FileFormat.PUFFIN)


@pytest.mark.parametrize("version", slow_except(["2"], ["1", "2"]))
def test_every_way_to_name_a_table(create, tmp_path, version):
    table = create(id_rows(range(4)), **{"format-version": version})
    table.delete("id = 1")
    older = table.metadata_location
    for number in (9, 8, 7):
        append(table, id_rows([number]))
    assert agreed_rows(table) == agreed_rows(table, table.metadata_location) == id_rows([0, 2, 3, 9, 8, 7])
    assert read(older, format="iceberg")[0] == id_rows([0, 2, 3])
    catalog = {"uri": f"sqlite:///{tmp_path}/lake/catalog.db"}
    assert read(NAMED["uri"], catalog=catalog)[0] == id_rows([0, 2, 3, 9, 8, 7])
    shutil.move(folder_of(table), tmp_path / "moved")
    assert read(tmp_path / "moved")[0] == id_rows([0, 2, 3, 9, 8, 7])


def test_columns_are_matched_by_id(create):
    inner = pa.struct({"km": pa.int32(), "old": pa.string(), "town": pa.string()})
    schema = {"id": pa.int32(), "a": pa.string(), "b": pa.string(), "gone": pa.string(), "x": pa.float32()}
    schema |= {"price": pa.decimal128(5, 2), "near": inner, "stops": pa.list_(inner), "by": pa.map_(pa.string(), inner)}
    place = {"km": 3, "old": "o", "town": "Ely"}
    row = {"a": "A", "b": "B", "gone": "G", "x": 0.1, "price": Decimal("1.25"), "near": place}
    rows = [{"id": n} | (row | {"stops": [place, None] * n, "by": [("k", place)]}) for n in range(20)]
    table = create(pa.Table.from_pylist(rows, pa.schema(schema)))
    with table.update_schema() as update:
        update.rename_column("a", "was_a").delete_column("gone").move_first("x")
        update.update_column("id", types.LongType()).update_column("x", types.DoubleType())
        update.update_column("price", types.DecimalType(20, 2))
        for parent in (("near",), ("stops", "element"), ("by", "value")):
            update.delete_column((*parent, "old")).rename_column((*parent, "town"), "city")
            update.update_column((*parent, "km"), types.LongType())
    with table.update_schema() as update:
        update.rename_column("b", "a").add_column("gone", types.StringType())
        update.add_column(("near", "old"), types.StringType())
    append(table, [{"id": 1 << 40, "a": "new", "gone": "back", "stops": [], "by": []}])
    first, *_, last = agreed_rows(table)
    assert (first["was_a"], first["a"], first["gone"], last["gone"]) == ("A", "B", None, "back")
    assert first["near"] == {"km": 3, "city": "Ely", "old": None}
    assert read(folder_of(table))[1].schema.field("price").type == pa.decimal128(20, 2)


def test_null_lists_and_maps_of_structs_stay_null(create, tmp_path):
    """pyiceberg makes such a list an empty one, as it writes and as it reads."""
    inner = pa.struct({"km": pa.int64()})
    schema = pa.schema({"id": pa.int64(), "near": inner, "stops": pa.list_(inner), "by": pa.map_(pa.string(), inner)})
    rows = [{"id": n, "near": None, "stops": None, "by": None} for n in range(30)]
    rows[11] = {"id": 11, "near": {"km": 1}, "stops": [{"km": 2}, None], "by": [("k", None), ("l", {"km": None})]}
    table = create(schema.empty_table(), append=False)
    pq.write_table(pa.Table.from_pylist(rows, table.schema().as_arrow()), path := tmp_path / "a.parquet")
    commit_file(table, path, DataFileContent.DATA, rows=len(rows))
    assert read(folder_of(table))[0] == rows


def test_partitions_of_every_transform_add_no_column(create):
    moments = [datetime(2026, 1, day, tzinfo=UTC) for day in (1, 2, 2)]
    rows = pa.table({"id": [1, 2, 3], "lang": ["007", "a/b=c", None], "at": moments})
    table = create(rows)
    with table.update_spec() as update:
        update.add_identity("lang")
    append(table, [row | {"id": row["id"] + 3} for row in rows.to_pylist()])
    assert len(agreed_rows(table)) == 6


def test_a_hive_file_has_neither_ids_nor_its_partition_columns(create, tmp_path):
    schema = pa.schema({"id": pa.int64(), "text": pa.string(), "day": pa.date32()})
    table = create(schema.empty_table(), append=False)
    with table.update_spec() as update:
        update.add_identity("day")
    pq.write_table(pa.table({"text": ["a"], "id": pa.array([1], pa.int32())}), path := tmp_path / "000000_0")
    commit_file(table, path, DataFileContent.DATA, partition=[20_000])
    with pytest.raises(JobError, match="no field ids"):
        read(folder_of(table))
    with table.transaction() as transaction:
        transaction.set_properties({"schema.name-mapping.default": table.schema().name_mapping.model_dump_json()})
    with table.update_schema() as update:
        update.rename_column("text", "body")
    assert agreed_rows(table) == [{"id": 1, "body": "a", "day": date(2024, 10, 4)}]


def test_defaults_of_version_3(create):
    table = create([{"id": 1}])
    metadata = json.loads(Path(table.metadata_location.removeprefix("file://")).read_text())
    for number, (kind, default) in enumerate(
        {"string": "en", "date": "2026-01-31", "decimal(4, 2)": "1.50"}.items(), 2
    ):
        field = {"id": number, "name": f"c{number}", "type": kind, "required": True, "initial-default": default}
        metadata["schemas"][-1]["fields"].append(field)
    path = folder_of(table) / "metadata/v9.metadata.json"
    path.write_text(json.dumps(metadata | {"format-version": 3, "last-column-id": 4, "next-row-id": 0}))
    rows = agreed_rows(StaticTable.from_metadata(str(path)))
    assert rows == [{"id": 1, "c2": "en", "c3": date(2026, 1, 31), "c4": Decimal("1.50")}]


@pytest.mark.parametrize("delete", [delete_positions, delete_by_vectors])
def test_deleted_positions(hashing_mill, create, delete):
    table = create(id_rows(range(40)), **{"write.parquet.row-group-limit": "8"})
    append(table, id_rows(range(40, 44)))
    sections = {"out": "out", "input": NAMED, "output": {"rows_per_part": 5, "max_removed_fraction": 1}}
    hashing_mill.run(**sections)
    first, second = data_paths(table)
    delete(table, {first: [0, 7, *range(8, 16)], second: [1]})
    delete(table, {first: [0, 7, *range(8, 16), 39]})
    ids = [row["id"] for row in agreed_rows(table)]
    assert ids == [*range(1, 7), *range(16, 39), 40, 42, 43]
    run = hashing_mill.run(**sections)
    assert (run["id"], run.result.rows_computed) == (ids, 0)


def test_equality_deletes_are_refused_where_they_apply(create, tmp_path):
    table = create(id_rows([1]), append=False)
    pq.write_table(pa.table({"id": [1]}), path := tmp_path / "deletes.parquet")
    commit_file(table, path, DataFileContent.EQUALITY_DELETES, equality_ids=[1])
    append(table, id_rows([1, 2]))
    assert read(folder_of(table))[0] == id_rows([1, 2])
    commit_file(table, shutil.copy(path, tmp_path / "more.parquet"), DataFileContent.EQUALITY_DELETES, equality_ids=[1])
    with pytest.raises(JobError, match="has equality deletes"):
        read(folder_of(table))


def test_tables_that_cannot_be_read_right(create, tmp_path):
    def refused(message, uri=None, **settings):
        with pytest.raises(JobError, match=message):
            read(uri or folder, **settings)

    table = create(id_rows([1]), append=False)
    folder, catalog = folder_of(table), {"uri": f"sqlite:///{tmp_path}/lake/catalog.db"}
    refused("has no rows")
    append(table, id_rows([1]))
    refused("matches files of an Iceberg table", f"{folder}/data/*.parquet")
    refused("matches files of an Iceberg table", folder.parent)
    refused("is no Iceberg table", folder / "data", format="iceberg")
    refused("names none", NAMED["uri"])
    refused("is iceberg://NAMESPACE.TABLE", "support.tickets", catalog=catalog)
    refused("has no Iceberg table 'support.other'", "iceberg://support.other", catalog=catalog)
    refused("there is no file", NAMED["uri"], catalog={"uri": f"sqlite:///{tmp_path}/typo.db"})
    # A writer that loses a race leaves its metadata behind.
    lost = shutil.copy(table.metadata_location[7:], folder / f"metadata/00001-{uuid.uuid4()}.metadata.json")
    refused("have the same number")
    append(table, id_rows([2]))
    assert read(folder)[0] == id_rows([1, 2])
    lost.unlink()
    Path(data_paths(table)[0][7:]).unlink()
    refused("which is missing")
    commit_file(table, tmp_path / "lake/catalog.db", DataFileContent.DATA, file_format=FileFormat.ORC)
    refused("has ORC data files")
    table.catalog.drop_table("support.tickets")
    create(id_rows([5]))
    refused("more than one table")
    assert read(NAMED["uri"], catalog=catalog)[0] == id_rows([5])
    (folder / "metadata/v99.metadata.json").write_text("{")
    refused("cannot be read")


@pytest.mark.parametrize("source", slow_except([NAMED], [NAMED, {"uri": "lake/support/tickets", "id_column": "id"}]))
def test_a_run_reads_one_snapshot_and_the_next_the_current_one(hashing_mill, create, monkeypatch, source):
    table, backend_run = create(id_rows(range(6))), hashing_mill.backend.run
    snapshot = str(table.current_snapshot().snapshot_id)

    def commit_meanwhile(groups):
        monkeypatch.setattr(hashing_mill.backend, "run", backend_run)
        table.overwrite(pa.Table.from_pylist(id_rows([0, 1, 2, 3, 4, 8, 9]), table.schema().as_arrow()))
        return backend_run(groups)

    monkeypatch.setattr(hashing_mill.backend, "run", commit_meanwhile)
    # The metric and the last step read the input again, after the other writer's commit.
    steps = {"model": {"input": {"keep_columns": ["id"]}}, "all": {"sql": "select count(*) as n from input"}}
    assert hashing_mill.steps(None, steps, input=source).table()["n"].to_pylist() == [6]
    for step in steps:
        manifest = json.loads((hashing_mill.folder / f"out/{step}/_rowmill/manifest.json").read_text())
        assert [pin["id"] for pin in manifest["snapshots"]] == [snapshot]
    verdict = verify_output(hashing_mill.folder / "out")
    assert (verdict["problems"], verdict["unchecked"], verdict["rows_recomputed"]) == ([], [], 7)
    again = hashing_mill.steps(None, steps, input=source)
    assert (again.steps["model"].rows_computed, again.table()["n"].to_pylist()) == (2, [7])
    assert hashing_mill.steps(None, steps, input=source).rows_computed == 0


@pytest.mark.slow
def test_a_column_that_was_dropped_and_added_again_is_empty(hashing_mill, create):
    table = create([row | {"a": "A", "b": "B"} for row in id_rows(range(2))])
    hashing_mill.run(out="out", input=NAMED)
    with table.update_schema() as update:
        update.delete_column("b")
    with table.update_schema() as update:
        update.add_column("b", types.StringType())
    run = hashing_mill.run(out="out", input=NAMED)
    assert (run["b"], run.result.rows_computed) == ([None, None], 0)


def test_shards_join_the_unfinished_plans_snapshot(hashing_mill, create):
    table = create(id_rows(range(4)))
    job = hashing_mill.job(out="out", input=NAMED, output={"rows_per_part": 2})
    assert not run_job(job, shard=(0, 2)).complete
    append(table, id_rows([4, 5]))
    assert run_job(job, shard=(1, 2)).table()["id"].to_pylist() == [0, 1, 2, 3]
    results = [run_job(job, shard=(index, 2)) for index in (1, 0)]
    assert [(result.complete, result.rows_computed) for result in results] == [(False, 0), (True, 2)]


def test_a_catalogues_credentials_are_never_stored(hashing_mill, create, log, monkeypatch):
    create(id_rows([1]))
    monkeypatch.setenv("LAKE_TOKEN", "token-from-the-environment")
    catalog = CATALOG | {"token": "${oc.env:LAKE_TOKEN}", "credential": f"client:{SECRET}", "s3": {"region": "eu-1"}}
    hashing_mill.run(out="out", input=NAMED | {"catalog": catalog})
    varied = {"input.catalog.credential": [f"client:{SECRET}"], "input.catalog": [catalog]}
    for key, values in varied.items():
        run_job(hashing_mill.job(out=f"out-{key}", input=NAMED, matrix={key: values}))
    files = (path for path in hashing_mill.folder.glob("out*/**/*") if path.is_file())
    stored = b"".join(str(path).encode() + path.read_bytes() for path in files) + "".join(log).encode()
    assert SECRET.encode() not in stored and b"token-from" not in stored
    again = load_job(hashing_mill.folder / "out/_rowmill/job.yaml")
    assert again.input.catalog == {
        "uri": f"sqlite:///{hashing_mill.folder}/lake/catalog.db",
        "token": "token-from-the-environment",
    }
    assert run_job(again).rows_computed == 0


def test_bad_catalogues(tmp_path):
    for settings, message in [
        ({}, "names no catalogue"),
        ({"name": "nowhere"}, "has a catalogue 'nowhere'"),
        ({"type": "sequel"}, "Choose from rest"),
        ({"type": "sql"}, "URI is required"),
        ({"uri": f"mysql://me:{SECRET}@127.0.0.1/db"}, r"mysql://\*\*\*@"),
        ({"uri": f"sqlite:///{__file__}"}, "not a database"),
    ]:
        with pytest.raises(JobError, match=f"^output.publish.catalog.*{message}"):
            open_catalog(settings, "output.publish.catalog")
    with pytest.raises(RunError, match="run the command again"):
        open_catalog({"uri": f"http://127.0.0.1:{free_port()}", "token": SECRET}, "input.catalog")
    assert open_catalog({"uri": f"sqlite:///{tmp_path}/new/catalog.db"}, "input.catalog").list_namespaces() == []


@pytest.mark.slow
def test_the_users_own_configuration_counts_only_by_name(tmp_path):
    entries = {name: {"uri": f"sqlite:///{tmp_path}/{name}.db", "token": name} for name in ("default", "prod")}
    lines = (f"  {name}:\n    uri: {entry['uri']}\n    token: {name}\n" for name, entry in entries.items())
    (tmp_path / ".pyiceberg.yaml").write_text("catalog:\n" + "".join(lines))
    script = f"""
import os; os.environ["PYICEBERG_HOME"] = {str(tmp_path)!r}
from rowmill.runner.inputs.iceberg import open_catalog
for settings in ({{"uri": "sqlite:///{tmp_path}/other.db"}}, {{"name": "prod"}}):
    print(open_catalog(settings, "key").properties.get("token"))
"""
    assert subprocess.check_output([sys.executable, "-P", "-c", script], text=True).split() == ["None", "prod"]


@pytest.mark.slow
def test_a_table_in_a_bucket(hashing_mill, tmp_path):
    with moto(tmp_path) as (root, options):
        catalog = {"uri": f"sqlite:///{tmp_path}/catalog.db", "warehouse": root, "s3.region": "eu-west-1"}
        catalog |= {"s3.endpoint": options["endpoint_url"], "s3.access-key-id": options["key"]}
        catalog |= {"s3.secret-access-key": SECRET, "py-io-impl": "pyiceberg.io.fsspec.FsspecFileIO"}
        (lake := SqlCatalog("default", **catalog)).create_namespace("support")
        rows = pa.Table.from_pylist(id_rows(range(3)))
        lake.create_table("support.tickets", rows.schema).append(rows)
        run = hashing_mill.run(input=NAMED | {"catalog": catalog})
        by_folder = hashing_mill.run(
            input={"uri": f"{root}/support/tickets", "storage_options": options, "id_column": "id"}
        )
        assert run.table == by_folder.table and run["id"] == [0, 1, 2]
        assert verify_output(run.folder, overrides=[f"input.catalog={json.dumps(catalog)}"])["ok"]
