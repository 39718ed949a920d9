"""From bytes to rows: finding a source, and reading each kind of file. Nothing here knows what a column means."""
