"""OrdRec: an ordinal model of ratings on the SVD++ score."""
