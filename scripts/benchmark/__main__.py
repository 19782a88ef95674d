"""The benchmarks behind docs/benchmarks.md. Run as `python scripts/benchmark JOB [MODEL...]`.

export    the real models and their samples, into studies/models
peers     accuracy, FP16 share and estimated QPS, beside AutoCast, onnxconverter-common and plain FP16
emulation the error of emulated winners on lavapipe, beside the emulated one
splits    wav2vec2 on short clips, with three splits of its samples
speed     the search's time on long models, beside AutoCast
front     hypervolume, beside exhaustive search, TPE and NSGA-II
memory    peak memory with a model over 2 GB, and with 1,000 samples
workers   trial rate of four workers beside one (a simulation)
"""

import argparse
import importlib
import sys

from environments import NAMES, ROOT, exported

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("job", choices=["export", "peers", "emulation", "splits", "speed", "front", "memory", "workers"])
parser.add_argument(
    "names", nargs="*", metavar="MODEL", help=f"for export, peers and emulation; default: {', '.join(NAMES)}"
)
arguments = parser.parse_args()
if unknown := set(arguments.names) - set(NAMES):
    parser.error(f"unknown model: {', '.join(sorted(unknown))}")
sys.path.append(str(ROOT))  # for the test suite's model generators
if arguments.job == "export":
    for name in arguments.names or NAMES:
        print(exported(name))
elif arguments.job in ("peers", "emulation"):
    importlib.import_module(arguments.job).main(arguments.names)
else:
    importlib.import_module(arguments.job).main()
