"""Everything that can be learnt only on a GPU, in stages of a few minutes. docs/gpu-report.md describes it."""
