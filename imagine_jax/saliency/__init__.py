"""Finding the salient object in a photo, from the features of a frozen backbone."""

# The height and width to which the whole photo is resampled for the backbone.
INPUT_PX = 336
