"""Our own studies: their measurements, and the pages in leaderboards/results."""
