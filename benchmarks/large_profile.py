"""Is a profile of a million rows read in bounded memory and linear time?

    python benchmarks/large_profile.py

Writes kernel_details.csv files of 100,000 and 1,000,000 rows, as wide as real ones (47 columns). A third
of the rows are matmuls, of 2,000 different shapes. Each file is read in a process of its own, which
reports the CPU time of the read and its peak resident memory. A bare pass of `csv.reader` over the
larger file shows how much of the time is spent on splitting rows.
"""

import csv
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from ascmm import read_shapes

TENSORS = "Input Shapes,Input Data Types,Input Formats,Output Shapes,Output Data Types,Output Formats"
COUNTERS = 37


def write_profile(path, rows):
    with path.open("w") as stream:
        counters = ",".join(f"counter_{number}" for number in range(COUNTERS))
        stream.write(f"Name,Type,Start Time(us),Duration(us),{TENSORS},{counters}\n")
        for row in range(rows):
            op, m = ("MatMulV2", "Add", "RmsNorm")[row % 3], 1 + row % 2000
            tensors = f'"""{m},4096;6144,4096""",DT_BF16;DT_BF16,ND;ND,"""{m},6144""",DT_BF16,ND'
            stream.write(f"{op}_{row},{op},{1.7e15 + row:.3f}\t,12.5,{tensors}" + ",0.125" * COUNTERS + "\n")


def count_calls(path):
    return sum(shape.count for shape in read_shapes(path))


def count_rows(path):
    with path.open() as stream:
        return sum(1 for _ in csv.reader(stream))


def timed(function, path):
    start = time.process_time()
    count = function(path)
    return count, time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(function, path):
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(timed, function, path).result()


def main():
    figures = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel_details.csv")
        for rows in 100_000, 1_000_000:
            write_profile(path, rows)
            calls, seconds, peak_mib = measure(count_calls, path)
            assert calls == len(range(0, rows, 3))
            figures.append((seconds, peak_mib))
            print(f"{rows:,} rows, {path.stat().st_size >> 20} MiB: {seconds:.2f} s, peak {peak_mib:.0f} MiB")
        _, bare_seconds, _ = measure(count_rows, path)

    (small_seconds, small_mib), (seconds, peak_mib) = figures
    print(f"ten times the rows take {seconds / small_seconds:.1f}x the time (target: about 10x)")
    print(f"ten times the rows take {peak_mib / small_mib:.2f}x the memory (target: about 1x)")
    print(f"the read takes {seconds / bare_seconds:.2f}x the time of a bare csv.reader pass")


if __name__ == "__main__":
    main()
