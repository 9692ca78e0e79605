"""`met sim`: simulate a kernel's compiler dump."""
