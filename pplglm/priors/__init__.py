"""Convert the user's prior specification to the parameters and the density that a fit uses."""
