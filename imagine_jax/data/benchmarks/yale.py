"""The Extended Yale Face Database B: a directory of differently lit images for each person."""

NAME = "yale_b"
# The last 12 of its 32 people are held out.
HELD_OUT_FRACTION = 3 / 8
