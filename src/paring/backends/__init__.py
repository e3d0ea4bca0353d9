"""File formats and their runtimes: the number formats that each offers, exporting, sessions and costs."""
