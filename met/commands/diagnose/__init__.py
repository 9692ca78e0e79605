"""`met diagnose`: what a log or a benchmark's result says, beside what met expects."""
