"""Outside programs that our answers are checked against."""
