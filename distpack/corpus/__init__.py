"""Lists input files and reads them into batches of records."""
