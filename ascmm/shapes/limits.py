"""The most that the readers take. docs/shapes.md states each of these."""

MAX_DIMENSION = 2**24
MAX_COUNT = 10**15
MAX_LAYERS = 10_000
MAX_SHAPES = 100_000  # different ones, over all files
MAX_ROWS = 1_000_000  # before equal ones merge; a profile's repeated calls are one row

MAX_PROFILE_BYTES = 8 * 2**30  # streamed
MAX_TABLE_BYTES = 256 * 2**20  # any other table, whose lines are counted before they are parsed
MAX_LINE_CHARACTERS = 2**20
MAX_DOCUMENT_CHARACTERS = 4 * 2**20  # YAML and JSON, which are held whole

MAX_YAML_DEPTH = 20
MAX_YAML_VALUES = 500_000  # an alias counts as all that it stands for
MAX_IMPORTS = 1_000
MAX_IMPORT_DEPTH = 10
