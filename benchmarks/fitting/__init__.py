"""What fidelity.py needs to fit and score the simulator: published rows as simulations, and stand-in kernels."""
