"""`data view`: a page that shows a dataset, with no server or network."""
