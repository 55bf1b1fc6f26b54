"""The fault campaign. docs/guarantees.md gives its method. Run it as `python -m tests.chaos`."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from kvkeep.host.sizes import format_size
from kvkeep.tiers.sealed.key import write_key
from tests.chaos import pools
from tests.chaos.campaign import BrokenPromiseError, Campaign, Plan


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--seed", type=int, default=0, help="it fixes each process's choices, but not their timing")
    parser.add_argument("--faults", type=int, default=100_000, help="how many to inject, at least")
    parser.add_argument("--kills", type=int, default=500, help="how many of them are SIGKILL")
    parser.add_argument("--workers", type=int, default=3, choices=range(2, 65), metavar="N", help="engine processes")
    parser.add_argument("--seconds", type=float, default=3600, help="give up after this long")
    parser.add_argument("--pool", choices=pools.KINDS, default="valkey", help="the server to start")
    parser.add_argument("--drives", type=int, default=1, help="folders of the disk tier")
    parser.add_argument("--shared-ram", action="store_true", help="one RAM tier for all workers")
    parser.add_argument("--key", action="store_true", help="encrypt the disk and the pool")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(prefix="kvkeep-chaos-") as scratch,
        tempfile.TemporaryDirectory(prefix="kvkeep-chaos-", dir="/dev/shm") as memory,
        pools.running(options.pool) as pool,
    ):
        write_key(key := Path(scratch, "key"))
        tiers = {
            "disk": [Path(scratch, f"kv-{number}") for number in range(options.drives)],
            "ram_folder": Path(memory) if options.shared_ram else "off",
            "key_file": key if options.key else "off",
        }
        plan = Plan(tiers, pool, options.seed, options.faults, options.kills, options.workers, options.seconds)
        campaign = Campaign(plan)
        start = time.monotonic()
        try:
            campaign.run()
        except BrokenPromiseError as error:
            sys.exit(f"FAILED after {campaign.tally.faults():,} faults, with seed {options.seed}: {error}")
    report(campaign.tally, pools.possible_faults(pool), time.monotonic() - start)


def report(tally, faults, seconds):
    print(f"{'Fault':<20}{'Injected':>10}{'Met':>10}")
    for kind in faults:
        print(f"{kind:<20}{tally[kind]:>10,}{tally[f'met {kind}']:>10,}")
    print(f"{'all':<20}{tally.faults():>10,}{sum(tally[f'met {kind}'] for kind in faults):>10,}")
    print(f"\n{tally['operations']:,} waits in {tally['stores']:,} stores, in {seconds:.0f} s.")
    print(f"The latest ended {max(tally.rows('overrun ms'))} ms past its deadline.")
    sources = ", ".join(f"{tally[f'from {tier}']:,} from {tier}" for tier in ("ram", "disk", "pool"))
    print(f"{tally['loads']:,} loads ({sources}) handed back {format_size(tally['checked bytes'])}, all of it right.")
    warm, last = (format_size(tally[f"{when} memory"]) for when in ("warm", "last"))
    print(f"The elder's memory was {warm} after a quarter of the faults, and {last} at the end.")
    print("No lease, thread, descriptor or file was left behind.")


if __name__ == "__main__":
    main()
