"""Text formats: lines, CSV and JSON."""
