"""One reader for each file format. Each gives the cells that the same table has as a CSV file."""
