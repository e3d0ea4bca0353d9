"""`compress`: making candidates, and choosing among them on the exported file."""
