"""Turn every config and quantisation dialect into one frozen record."""
