"""Our own studies: their candidates, their measurements, and the pages in leaderboards/results."""
