"""`report.html`, and the pictures that it shows."""
