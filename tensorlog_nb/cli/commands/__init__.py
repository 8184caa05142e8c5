"""The command table shared by `%tensorlog COMMAND` and `tensorlog COMMAND`."""

from .analysis import CHECK, COMPARE, CONTEXTS, DESCRIBE, DIFF, WHERE
from .capture import CAPTURE
from .contents import DUMP, INFO, LIST, METADATA
from .corpora import FILES, VOCAB
from .explanations import ADVANTAGES, AGREEMENT, BLAME, DIFF_ASSEMBLY, RANK, SOURCE, WHAT_IF
from .models import DIFF_MODELS
from .outputs import BROWSE, PLOT, SAVE
from .print_tensor import PRINT
from .settings import ARRAYS, WIDTH

COMMANDS = {
    command.name: command
    for group in (
        (INFO, METADATA, LIST, PRINT, DUMP, BROWSE, SOURCE),
        (CHECK, WHERE, DESCRIBE, CONTEXTS, FILES, AGREEMENT, RANK, COMPARE, DIFF, DIFF_MODELS),
        (PLOT, SAVE, VOCAB, CAPTURE, BLAME, WHAT_IF, ADVANTAGES, DIFF_ASSEMBLY, WIDTH, ARRAYS),
    )
    for command in group
}
