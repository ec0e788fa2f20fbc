"""The matmuls that a server runs for a Hugging Face model, worked out from its config."""
