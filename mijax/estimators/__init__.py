"""Information measures of count tables."""
