"""Compiles the kernels for several GPUs, and tabulates what they need. It takes nvcc and no GPU."""

import argparse
import re
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.tables import markdown

ROOT = Path(__file__).resolve().parent.parent
SOURCES = ROOT / "csrc"
ARCHITECTURES = ("sm_75", "sm_80", "sm_89", "sm_120")
FLAGS = ("-std=c++20", "-DNDEBUG", "--expt-relaxed-constexpr", "-x=cu", "-cubin", "-res-usage")
# Arithmetic, comparisons and conversions, which all run on the float64 units.
FLOAT64 = re.compile(r"D(ADD|MUL|FMA|SETP|MNMX)|(F2F|I2F|F2I|FRND)\S*\.[FSU]64")


class Kernel(NamedTuple):
    name: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    instructions: int
    float64_instructions: int


def output_of(*command: object) -> str:
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(list(map(str, command)), check=True, **options).stdout


def kernels_of(source: Path, architecture: str, folder: Path) -> list[Kernel]:
    binary = folder / f"{source.name}.{architecture}.cubin"
    launchers = ["-include", "cuda/launchers.cuh"] if source.suffix == ".h" else []
    log = output_of(
        "nvcc", *FLAGS, f"-arch={architecture}", "-I", SOURCES, *launchers, source, "-o", binary
    )
    opcodes = {
        code.split()[0]: Counter(re.findall(r"\*/ +(?:@\S+ +)?([A-Z][\w.]+)", code))
        for code in output_of("cuobjdump", "-sass", binary).split("Function : ")[1:]
    }
    kernels = []
    for report in log.split("Compiling entry function '")[1:]:
        symbol = report.split("'")[0]
        found = (
            re.search(rf"(\d+) {unit}", report) for unit in ("reg", "bytes spill st", "bytes smem")
        )
        kernels.append(
            Kernel(
                output_of("c++filt", symbol).strip(),
                *(int(match[1]) if match else 0 for match in found),
                opcodes[symbol].total(),
                sum(count for code, count in opcodes[symbol].items() if FLOAT64.match(code)),
            )
        )
    return kernels


def cell(kernels: list[Kernel]) -> str:
    single = [kernel for kernel in kernels if not re.search(r"<[^(]*double", kernel.name)]
    share = max((k.float64_instructions / k.instructions for k in single), default=0)
    registers, spilled, shared = (max(kernel[field] for kernel in kernels) for field in (1, 2, 3))
    return f"{registers} / {spilled} / {shared / 1024:.0f} / {share:.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", help="as instances/delta.h (default: all)")
    parser.add_argument("--folder", type=Path, default=ROOT / "build" / "resources")
    parser.add_argument("--jobs", type=int, default=4)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    sources = sorted(SOURCES.glob("instances/*.h")) + sorted(SOURCES.glob("cuda/*.cu"))
    sources = [SOURCES / name for name in args.sources] or sources
    with ThreadPoolExecutor(args.jobs) as pool:
        jobs = {
            str(source.relative_to(SOURCES)): [
                pool.submit(kernels_of, source, name, args.folder) for name in ARCHITECTURES
            ]
            for source in sources
        }
        with (args.folder / "kernels.tsv").open("w") as listing:
            print("architecture", *Kernel._fields, sep="\t", file=listing)
            for row in jobs.values():
                for architecture, job in zip(ARCHITECTURES, row, strict=True):
                    for kernel in job.result():
                        print(architecture, *kernel, sep="\t", file=listing, flush=True)
    found = {name: [job.result() for job in row] for name, row in jobs.items()}
    lines = ([name, *map(cell, row)] for name, row in found.items() if row[0])
    print(markdown(["Registers / spilled bytes / shared KB / float64", *ARCHITECTURES], lines))


if __name__ == "__main__":
    main()
