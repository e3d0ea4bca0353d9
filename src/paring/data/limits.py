"""The most that Paring reads. Each limit lies above what real data holds, and bounds the memory that reading takes."""

LONGEST_LINE = 10_000_000  # characters, of a line or of a quoted cell
LONGEST_TEXT = 5_000_000  # characters; War and Peace has 3.2 million
DEEPEST_NESTING = 100  # levels of JSON
MOST_FILE_COLUMNS = 10_000
MOST_TABLE_COLUMNS = 2000  # of a table model, which has features for each
MOST_EXTRA_KEYS = 2000  # in a JSON file, beyond those of its fullest object: each is a cell of every row
MOST_LINES_WITHOUT_A_ROW = 2_000_000  # a spreadsheet may save a million empty rows below its data
MOST_SHEET_CELLS = 50_000_000
MOST_PIXELS = 150_000_000
MOST_ASPECT_RATIO = 500  # resizing the shorter side multiplies the longer one too

# Bytes, unpacked. A workbook and a JSON array are read whole.
LARGEST_FILE = 20_000_000_000
LARGEST_WORKBOOK = 500_000_000
LARGEST_JSON = 300_000_000
