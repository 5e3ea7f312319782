"""Find the mode for a design, a family and a prior. Solvers read only a family's traits."""
