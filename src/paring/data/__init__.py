"""Files and Python objects to rows."""
