"""DAVIS: clips with an object mask for every frame."""

# The subdirectories with the frames and the labels of the clips.
CLIP_DIRECTORIES = "JPEGImages/480p", "Annotations/480p"
