"""The chips: what they are made of, how fast they are, and the targets that they offer."""

from ascmm.hardware.architectures import BLOCK_BYTES, FRACTAL_BYTES, FRACTAL_ROWS, SUB_BLOCKS, even_edge
from ascmm.hardware.chips import CHIPS, DEFAULT_SOC, Chip, chip
from ascmm.hardware.profiles import SHIPPED_PROFILE, SHIPPED_PROFILES, Profile, load_profile, profile_for
from ascmm.hardware.targets import BACKEND_TRAITS, BACKENDS, CACHE_STATES, DEVICE, EMBEDDED, Target, Traits, make_target
