"""Operations on image arrays that work with NumPy and with JAX's tracers."""
