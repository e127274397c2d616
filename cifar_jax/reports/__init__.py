"""What people look at: report.html, its figures, and what is refreshed during training."""
