"""Images and clips with label maps, for the recipes `segment`, `crf` and `propagate`."""
