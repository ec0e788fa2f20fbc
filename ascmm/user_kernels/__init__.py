"""`@ascmm.tunable`: the search, the checks and the lookup for any `@asc.jit` kernel."""
