"""The algorithms behind the penalties' proxes and projections."""
