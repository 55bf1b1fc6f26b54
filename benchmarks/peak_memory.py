"""Peak resident memory with kvkeep, beside the model's own. Each case is a process that runs the same calls.

The calls are two long prompts, which overflow the RAM tier, then a new question about each.
"""

import contextlib
import resource
import subprocess
import sys

RAM_MIB = [0, 256]
RUNS = 2


def run_calls(ram_mib):
    import torch
    from common import NEW, PREFIX, generate, load_model, scratch_folder, tokens

    import kvkeep

    model = load_model()
    with scratch_folder() as folder:
        kept = None if ram_mib is None else kvkeep.attach(model, disk=folder, ram=f"{ram_mib}MiB")
        with kept or contextlib.nullcontext():
            for call in range(4):
                generate(model, torch.cat([tokens(PREFIX, call % 2), tokens(NEW, 2 + call)], 1), new=8)
                assert kept is None or kept.last.cached_tokens == PREFIX * (call >= 2)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)


def peaks(*arguments):
    return [int(subprocess.check_output([sys.executable, __file__, *arguments])) for _ in range(RUNS)]


def main():
    from statistics import median

    from common import spread

    print(f"Peak memory in MiB: median (least-most) of {RUNS} processes")
    own = peaks("plain")
    print(f"  without kvkeep {spread(own, 0)}")
    for ram in RAM_MIB:
        ours = peaks(str(ram))
        print(f"  ram={ram}MiB {spread(ours, 0)}: the model's own, plus ram, {median(ours) - median(own) - ram:+.0f}")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        run_calls(None if sys.argv[1] == "plain" else int(sys.argv[1]))
    else:
        main()
