"""How a case is run: ranks, contenders, the check that they agree, timing, counters and the report."""
