"""All-pairs scans."""
