"""The curation stages, which find the documents that a job leaves out."""
