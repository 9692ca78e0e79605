"""Price kernels: roofline, sum-product circuit, conformal bound and fitting."""
