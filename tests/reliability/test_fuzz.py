from tests.reliability.fuzz import TARGETS
from tests.support import run_python


def test_mutated_input_never_crashes_hangs_or_leaves_its_bounds(tmp_path):
    code = "from tests.reliability.fuzz import main; main(600)"
    result = run_python(code, NUMBA_BOUNDSCHECK="1", NUMBA_CACHE_DIR=str(tmp_path), NUMBA_OPT="0")
    assert result.returncode == 0, result.stdout + result.stderr
    sound = {words[0]: int(words[3]) for words in map(str.split, result.stdout.splitlines())}
    assert sound.keys() == TARGETS.keys()
    assert all(0 < count < 600 for count in sound.values()), sound
