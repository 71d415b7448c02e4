"""Matrix completion on factors, behind ``MatrixCompletion`` and ``SpectralImputer``."""
