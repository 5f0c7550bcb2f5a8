"""Label maps: their files, class numbering and unknown values."""
