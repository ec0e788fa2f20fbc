"""How a matmul is checked at any size: inputs that cost no memory, projections, and a proof from addresses."""
