"""What users call on their own models: `estimate`, `what_fits` and `audit`."""
