"""Ask a job while it hangs: `processes` finds its ranks, and `snapshots` saves where they stand."""
