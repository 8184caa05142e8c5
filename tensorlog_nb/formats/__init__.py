"""One module or package per file format. `protocols.py` defines their interface."""
