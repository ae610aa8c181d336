"""The audit's power on one Gaussian release, and its false alarms on a correct mechanism."""

from dataclasses import replace

import pandas as pd
from common import parse, parser, save_figure, save_table

import tff_clientdp as cdp

ONE_RELEASE = cdp.Settings(rounds=1, sampling_rate=1, clipping="fixed", delta=1e-5, seed=0)
COLUMNS = ["epsilon", "estimate", "lower_bound", "refuted"]

if __name__ == "__main__":
    arguments = parse(parser(__doc__))
    canaries, seeds = (50, 2) if arguments.quick else (None, 100)
    data, quiet = cdp.load_data("digits", clients=10), cdp.Execution(progress=False)
    audits = [
        cdp.audit(data, replace(ONE_RELEASE, epsilon=epsilon), canaries=canaries, execution=quiet)
        for epsilon in (1, 4, 8)
    ]
    power = pd.DataFrame([audit.summary for audit in audits])[COLUMNS]
    save_table(power, arguments.results / "audit_power.csv")
    save_figure(audits[1].plot(), arguments.results / "audit.png")

    # At a small ε the bound comes closest to the claim, so false alarms are likeliest there.
    small, one_core = replace(ONE_RELEASE, epsilon=0.1), replace(quiet, workers=1)
    alarms = sum(
        cdp.audit(data, replace(small, seed=seed), canaries=300, execution=one_core).refuted
        for seed in range(seeds)
    )
    soundness = pd.DataFrame([{"seeds": seeds, "false_alarms": alarms, "confidence": 0.95}])
    save_table(soundness, arguments.results / "audit_soundness.csv")
