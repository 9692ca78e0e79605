"""`met check`: whether the servers of a deployment will start."""
