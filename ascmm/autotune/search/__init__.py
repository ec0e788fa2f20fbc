"""Which config to try next: the legal space of a shape, and the samplers that pick from it."""
