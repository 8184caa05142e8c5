from pathlib import Path

from ..logs import encode_log


def test_magic_accepts_the_shared_path_of_rank_files(shell):
    for rank in range(2):
        Path(f"train.rank{rank}.log").write_bytes(encode_log({"x": [1.0, 2.0, 3.0]}))
    assert shell.run_line_magic("tensorlog", "describe train.log")["x"]["count"] == 6
