"""The functions behind `log.source()`, under the names of TensorFlow's debugger."""

from .core.trail import is_library_file as guess_is_library_file
from .provenance.files import (
    is_extension_compiled_python_source,
    is_extension_uncompiled_python_source,
    load_source,
)
from .provenance.lines import annotate_source, list_source_files_against_dump
from .provenance.profile import ProfileRecord, annotate_source_against_profile

__all__ = [
    "ProfileRecord",
    "annotate_source",
    "annotate_source_against_profile",
    "guess_is_library_file",
    "is_extension_compiled_python_source",
    "is_extension_uncompiled_python_source",
    "list_source_files_against_dump",
    "load_source",
]
