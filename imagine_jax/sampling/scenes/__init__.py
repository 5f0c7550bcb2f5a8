"""The three scenes of the informed sampler's paper. Each module's `scene` function builds one."""

# The standard deviation of the noise in all three.
SIGMA = 0.02
