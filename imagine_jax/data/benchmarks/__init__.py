"""The file layout and the split of each public data set."""
