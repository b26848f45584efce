"""Other tools' data and models, in and out."""
