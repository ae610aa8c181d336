"""Many runs: comparisons, sweeps and audits."""
