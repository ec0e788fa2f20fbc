"""Times a kernel: records its instructions, then plays them through a model of the pipes and of L2."""
