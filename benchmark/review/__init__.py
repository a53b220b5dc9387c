"""Looking at labels: audits, suggestions, and merging a review into a user's table."""
