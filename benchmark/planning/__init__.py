"""From a grid's description to its cells. Whatever can be found wrong is found here, before any training."""
