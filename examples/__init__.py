"""Examples. They are installed with the package, so that they run without a checkout."""
