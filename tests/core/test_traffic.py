import gzip
import json
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from genbench.core import traffic, traffic_columns
from genbench.core.errors import InputError

START = datetime(2026, 3, 14, 11, 59, 58, 250_000)
OFFSETS = [0, 1.5, 3602.25, 90_000.5]
MOMENTS = [START + timedelta(seconds=offset) for offset in OFFSETS]


@pytest.fixture
def read(tmp_path):
    def of(*lines, name="log.csv"):
        (tmp_path / name).write_text("\n".join(map(str, lines)) + "\n")
        return traffic.read(tmp_path / name)

    return of


def epoch(moment):
    return moment.replace(tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    "written",
    [
        datetime.isoformat,
        lambda one: f"{one.isoformat()}Z",
        lambda one: f"{one + timedelta(hours=5, minutes=30)}+05:30",
        lambda one: f"{one - timedelta(hours=one.day - 7)}-0{one.day - 7}:00",
        lambda one: f"{one} UTC",
        lambda one: f"{one:%m/%d/%Y %I:%M:%S.%f %p}",
        lambda one: f"{one:%d/%m/%y %H:%M:%S.%f}",
        lambda one: f'"{one:%d.%m.%Y %H:%M:%S,%f}"',
        lambda one: f"[{one:%d/%b/%Y:%H:%M:%S.%f} +0000]",
        lambda one: f'"{one:%a, %d %b %Y %H:%M:%S.%f} GMT"',
        epoch,
        lambda one: round(epoch(one) * 1e3),
        lambda one: round(epoch(one) * 1e3) * 10**6,
        lambda one: (one - datetime(1899, 12, 30)) / timedelta(days=1),
    ],
)
def test_times_read_alike_in_every_form_and_order(read, written):
    log = read("Created At,steps", *(f"{written(MOMENTS[row])},{row}" for row in (2, 0, 3, 1)))
    assert log.times_s == pytest.approx(OFFSETS, abs=1e-5)
    assert log.start.replace(tzinfo=None) == START
    assert log.sizes["steps"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("large", [False, True])
def test_every_kind_of_file_reads_alike(tmp_path, monkeypatch, large):
    import openpyxl

    monkeypatch.setattr(traffic_columns, "HEAD_BYTES", 130 if large else 1 << 20)
    columns = {"timestamp": MOMENTS, "Task": list("abab"), "audio_seconds": [1.5, None, 3, 4.25]}
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    texts = [["" if cell is None else str(cell) for cell in row] for row in rows]
    (tmp_path / "log.tsv").write_text("\n".join(map("\t".join, texts)), "utf-16")
    (tmp_path / "log.csv.gz").write_bytes(gzip.compress("\n".join(map(",".join, texts)).encode()))
    german = [[time, task, size.replace(".", ",")] for time, task, size in texts]
    (tmp_path / "log.csv").write_text("\r\n".join(map(";".join, german)), "utf-8-sig")
    lines = (json.dumps(dict(zip(columns, row, strict=True)), default=str) for row in rows[1:])
    (tmp_path / "log.jsonl").write_text("\n".join(lines))
    pyarrow.parquet.write_table(pa.table(columns), tmp_path / "log.parquet")
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(tmp_path / "log.xlsx")
    for path in tmp_path.iterdir():
        log = traffic.read(path)
        assert log.times_s == pytest.approx(OFFSETS, abs=1e-3), path.name
        assert (log.workloads.tolist(), len(log.warnings)) == (list("abab"), 1), path.name
        np.testing.assert_equal(log.sizes["audio_seconds"], [1.5, np.nan, 3, 4.25])


@pytest.mark.parametrize(
    ("lines", "gap_s", "sizes"),
    [
        (
            [
                '{"timestamp": 0, "input_length": 70, "output_length": 5, "hash_ids": [0]}',
                '{"timestamp": 30000, "input_length": 80, "output_length": 6, "hash_ids": [1]}',
            ],
            30,
            {"prompt_tokens": [70, 80], "output_tokens": [5, 6]},
        ),
        (
            [
                "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type",
                *("5,A,70,5,75,API log", "9,A,1,0,1,API log", "30005,A,80,6,86,API log"),
            ],
            30_000,
            {"prompt_tokens": [70, 80], "output_tokens": [5, 6]},
        ),
        (
            [
                "TIMESTAMP,ContextTokens,GeneratedTokens",
                *("2026-05-10 00:00:00.0099300,70,5", "2026-05-10 00:00:30.0099300,80,6"),
            ],
            30,
            {"prompt_tokens": [70, 80], "output_tokens": [5, 6]},
        ),
        (
            [
                "gmt_create,predict_status,exec_time_seconds,num_images_per_prompt,num_inference_steps",
                "2026-01-05 16:00:00,SUCCEED,32.0,1.0,30.0",
                "2026-01-05 16:00:10,FAILED,1.0,1.0,30.0",
                "2026-01-05 16:00:30,SUCCEED,40.0,8.0,40.0",
            ],
            30,
            {"steps": [30, 40], "images": [1, 8], "service_s": [32, 40]},
        ),
        (
            [
                "prompt,step,width,height,timestamp",
                "a,50,512,512,1660000000",
                "b,9,8,8,",
                "c,20,64,32,1660000030",
            ],
            30,
            {"steps": [50, 20], "pixels": [512 * 512, 64 * 32]},
        ),
    ],
    ids=["Mooncake", "BurstGPT", "Azure", "GenTD26", "DiffusionDB"],
)
def test_the_columns_of_public_traces(read, lines, gap_s, sizes):
    log = read(*lines, name="trace.txt")
    assert log.times_s == pytest.approx([0, gap_s], abs=1)
    assert {name: values.tolist() for name, values in log.sizes.items()} == sizes
    assert sum("left out 1 row" in text for text in log.warnings) == (len(lines) == 4)


@pytest.mark.parametrize(("form", "step_s"), [("%F %T", 1), ("%F %H:%M", 60), ("%Y%m%d%H%M", 60)])
def test_requests_that_share_a_coarse_time_are_spread_over_it_in_one_way(read, form, step_s):
    lines = ["time", *[f"{START:{form}}"] * 200]
    log = read(*lines)
    assert 0.9 * step_s < log.times_s[-1] < step_s and len(set(log.times_s)) == 200
    assert log.times_s.tolist() == read(*lines).times_s.tolist()
    assert len(log.warnings) == (step_s > 1)


@pytest.mark.parametrize(
    ("header", "hour"),
    [("hour", "{}"), ("hour", "{:02}:00"), ("hour", "2026-03-14T{:02}"), ("date,hour", "2026-03-14,{}")],
)
def test_counts_for_each_hour(read, header, hour):
    counts = {0: 0, 1: 1200, 3: 7, 4: 0}
    log = read(f"{header},requests", *(f"{hour.format(at)},{count}" for at, count in counts.items()))
    assert (log.by_hour().tolist(), log.span_s) == ([0, 1200, 0, 7, 0], 5 * 3600)


FOLD = ["2026-10-25 02:10:05", "2026-10-25 02:50:00", "2026-10-25 02:05:00", "2026-10-25 03:20:00"]


@pytest.mark.parametrize(
    ("unclear", "mended"),
    [
        (
            ["time", "03/04/2026 10:00:01", "05/04/2026 10:00:02"],
            ["time", "03/04/2026 10:00", "13/04/2026 9:00"],
        ),
        (["time", "13/04/2026 10:00", "04/13/2026 10:00"], ["time", "2026-04-13 10:00", "2026-04-13 10:00"]),
        (["time", 0, 2500, 90000], ["time_ms", 0, 2500, 90000]),
        (["time", *FOLD], ["timestamp_utc", *FOLD]),
        (["time", *FOLD[::-1]], ["time", *(f"{one}+0{2 - row // 2}:00" for row, one in enumerate(FOLD))]),
        (
            ["time", "2026-04-13 10:00Z", "2026-04-13 11:00"],
            ["time", "2026-04-13 10:00Z", "2026-04-13 11:00Z"],
        ),
        (["time", "2026-04-13 10:00 CST"], ["time", "2026-04-13 10:00 -06:00"]),
        (["time", "1.77348E+12", "1.77348E+12"], ["time", 1773480000123, 1773480000456]),
        (["time", 0, 1773480000, 1773480005], ["time", 1773480000, 1773480005]),
        (["hour,volume", "9,100", "10,300"], ["hour,requests", "9,100", "10,300"]),
        (["time_s,steps", "1,-2"], ["time_s,steps", "1,2"]),
        (["when,steps", "1,2"], ["timestamp,steps", "1,2"]),
        (["time_s,status", "1,500"], ["time_s,status", "1,200"]),
        (["hour,requests", "1,30000000"], ["hour,requests", "1,3"]),
    ],
)
def test_what_is_unclear_is_refused_and_the_remedy_works(read, unclear, mended):
    with pytest.raises(InputError, match=r"log\.csv"):
        read(*unclear)
    assert len(read(*mended))


def test_a_sorted_log_whose_peak_is_in_a_repeated_hour_gets_a_warning(read):
    assert len(read("time", *sorted(FOLD)).warnings) == 1
    assert not read("time", *(one.replace("-25", "-18") for one in sorted(FOLD))).warnings


def test_a_log_over_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(traffic, "MAX_REQUESTS", 3)
    with pytest.raises(InputError, match="limit of 3 rows"):
        read("time_s", *range(4))


def test_a_workload_a_stretch_and_a_rate(read):
    log = read("time_s,workload,steps", "0.5,a,1", "3700.5,B,2", "3701.5,a,3", "3705.5,B,4", "7300.5,B,5")
    assert (log.of("b").times_s.tolist(), log.of("b").span_s) == ([3700, 3705, 7300], log.span_s)
    with pytest.raises(InputError, match="'B', 'a'"):
        log.of("c")
    busiest = log.busiest(10).scaled(2)
    assert (busiest.times_s.tolist(), busiest.span_s) == ([0, 0.5, 2.5], 5)
    assert busiest.sizes["steps"].tolist() == [2, 3, 4]
    assert log.by_hour().tolist() == [1, 3, 1]


def test_the_example_is_a_day_with_bursts():
    log = traffic.read(traffic.EXAMPLE)
    assert not log.warnings and log.by_hour().max() > 3 * log.by_hour().mean()
