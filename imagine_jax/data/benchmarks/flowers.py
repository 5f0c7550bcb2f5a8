"""Oxford's 17 Category Flower Dataset: one directory of images, split by content."""

# Each image gives one central crop, whatever its size.
MIN_CROPS = 1
# The size of the central hole for in-painting, as a fraction of the image's.
HOLE_FRACTION = 0.25
