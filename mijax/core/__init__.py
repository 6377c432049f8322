"""Array handling, errors and option checks that every layer shares."""
